"""Words a job's metrics in Prometheus's text format, for node_exporter's textfile collector.

All are gauges. They need so little of the format that no client library has to be installed.
"""

from collections.abc import Iterator, Mapping

from megatron.hotpath.analysis.results.metrics import JobMetrics
from megatron.hotpath.base.text import printable
from megatron.hotpath.formats import frames
from megatron.hotpath.formats.phases import PHASES
from megatron.hotpath.formats.step_figures import StepFigures

_MOST_CULPRITS = 16
_LONGEST_LABEL = 200
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})

# The collector refuses two files that describe one metric differently, so these name no job.
_HELP = {
    "status_timestamp_seconds": "When hotpath status looked at the job.",
    "state": "1 for the state that the job is in.",
    "step": "The step under way, or the last one begun.",
    "train_iters": "The step at which the job will finish.",
    "idle_seconds": "The time since the job's last progress.",
    "ranks": "The number of ranks in the job.",
    "live_ranks": "The number of ranks that still write heartbeats.",
    "failure": "1 for the kind of failure that ended the job or hangs it.",
    "failure_info": "The first rank to fail, and where it did.",
    "culprit_ranks": "The number of ranks at fault.",
    "culprit_info": f"A rank at fault, and where it is. At most {_MOST_CULPRITS} are listed.",
    "last_step_timestamp_seconds": "When the last recorded step ended.",
    "step_seconds": "The mean of the latest steps, without checkpoints and evaluation.",
    "phase_seconds": "A phase's mean time in the latest steps.",
    "wait_seconds": "The part of a phase that was spent waiting for other ranks.",
    "tokens_per_second": "The whole job's tokens a second in the latest steps.",
    "flops_per_gpu": "Each GPU's floating-point operations a second in the latest steps.",
    "mfu_ratio": "Those operations as a share of the GPU's dense BF16 peak.",
    "skipped_updates_ratio": "The share of the latest steps whose update was skipped.",
    "memory_bytes": "The most memory of any rank whose record was read.",
}

# A metric's name, its value, and its labels. A value of None leaves the series out.
type _Series = tuple[str, float | None, Mapping[str, object]]


def as_text(metrics: JobMetrics) -> str:
    """Return the whole file. The label `run` keeps one job's series apart from another's."""
    by_name: dict[str, list[str]] = {}
    for name, value, labels in _series(metrics):
        if value is not None:
            texts = {key: str(v)[:_LONGEST_LABEL] for key, v in labels.items() if v is not None}
            pairs = {"run": str(metrics.directory), **texts}.items()
            inside = ",".join(f'{k}="{printable(text).translate(_ESCAPES)}"' for k, text in pairs)
            by_name.setdefault(name, []).append(f"hotpath_{name}{{{inside}}} {value!r}\n")
    return "".join(
        f"# HELP hotpath_{name} {_HELP[name]}\n# TYPE hotpath_{name} gauge\n{''.join(lines)}"
        for name, lines in by_name.items()
    )


def _series(metrics: JobMetrics) -> Iterator[_Series]:
    status = metrics.status
    yield "status_timestamp_seconds", round(metrics.time, 3), {}
    yield from (("state", int(now), {"state": state}) for state, now in metrics.states.items())
    yield "step", status.step, {}
    yield "train_iters", metrics.train_iters, {}
    yield "idle_seconds", status.idle_seconds, {}
    yield "ranks", metrics.ranks, {}
    yield "live_ranks", metrics.live_ranks, {}
    yield from (("failure", int(has), {"kind": k}) for k, has in metrics.failure_kinds.items())
    if failure := metrics.failure:
        place = {"phase": failure.phase, "where": _short(failure.where)}
        yield "failure_info", 1, {"kind": failure.kind, "rank": failure.rank, **place}
    yield "culprit_ranks", len(status.culprits), {}
    for each in status.culprits[:_MOST_CULPRITS]:
        place = {"phase": each.phase, "where": _short(each.line)}
        yield "culprit_info", 1, {"rank": each.rank, "host": each.host, **place}
    if metrics.latest:
        yield from _latest_steps(metrics.latest)


def _short(line: str | None) -> str | None:
    return frames.short(line) if line else None


def _latest_steps(latest: StepFigures) -> Iterator[_Series]:
    yield "last_step_timestamp_seconds", latest.last_time, {}
    yield "step_seconds", latest.step_seconds, {}
    yield from (("phase_seconds", latest.phase_seconds.get(p), {"phase": p}) for p in PHASES)
    yield from (("wait_seconds", latest.wait_seconds.get(p), {"phase": p}) for p in PHASES)
    yield "tokens_per_second", latest.tokens_per_second, {}
    yield "flops_per_gpu", latest.tflops_per_gpu and 1e12 * latest.tflops_per_gpu, {}
    yield "mfu_ratio", latest.mfu, {}
    yield "skipped_updates_ratio", latest.skipped_share, {}
    yield from (("memory_bytes", size, {"kind": k}) for k, size in latest.memory_bytes.items())
