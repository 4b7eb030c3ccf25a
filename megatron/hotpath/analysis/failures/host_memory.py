"""Tells a rank that was killed for host memory from one that was killed for another reason."""

from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from megatron.hotpath.analysis.failures.failure import Failure, HostFigures
from megatron.hotpath.base.text import binary_size
from megatron.hotpath.formats import advice, memory
from megatron.hotpath.formats.advice import table
from megatron.hotpath.formats.advice.remedy import either
from megatron.hotpath.formats.memory import HostMemory
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.liveness.pulses import Job

if TYPE_CHECKING:
    from megatron.hotpath.analysis.failures.history import History

WHO_KILLED = (
    "Ask who killed it: the scheduler's log (`sacct` under Slurm) shows a cancellation or a failed "
    "node, and `dmesg` on the node shows a kill for memory. A call of `os._exit` looks the same."
)
_FULL = 0.95  # the share of a limit from which a kill is put down to it
_SUDDEN = 2  # growth by this factor since the last recorded step
_MANY_PAGES_BYTES = 4 << 20

type _Sign = Literal["error", "kernel", "limit", "growth"]


def rank_killed_for_memory(job: Job) -> int | None:
    """Return the largest of the ranks that vanished where memory had run out, if any did.

    A launcher or a scheduler often kills the other ranks too, and the kernel picks the largest.
    """
    signs = {rank: _sign_of_pressure(job, rank) for rank in job.vanished}
    proven = [rank for rank, sign in signs.items() if sign == "kernel"]
    # If every rank on several nodes vanished at once, a full node proves nothing.
    nodes = {each.hostname for each in job.heartbeats.values()}
    all_at_once = len(signs) == len(job.heartbeats) and len(nodes) > 1
    likely = [] if all_at_once else [rank for rank, sign in signs.items() if sign]

    def size(rank: int) -> int:
        sample = job.heartbeats[rank].host_memory
        return sample.own + sample.workers if sample else 0

    return max(sorted(proven or likely), key=size) if proven or likely else None


def _sign_of_pressure(job: Job, rank: int) -> _Sign | None:
    sample = job.heartbeats[rank].host_memory
    if job.died.get(rank) or (sample and sample.recent_kills):
        return "kernel"
    return "limit" if sample and sample.used >= _FULL * sample.limit > 0 else None


def explain_kill(failure: Failure, job: Job) -> Failure:
    """Explain the kill of a rank, or of one of its loader workers."""
    rank = failure.rank
    assert rank is not None
    past, heartbeat = _history(job, rank), job.heartbeats[rank]
    if heartbeat.failure is None and past.last_step and past.last_step >= (failure.step or 0):
        # The record is newer than the heartbeats, which are written only every few seconds.
        failure = replace(failure, step=past.last_step + 1, phase=None)
        if heartbeat.phase == "shutdown":
            failure = replace(failure, step=past.last_step, phase=heartbeat.phase)
    sign = _sign_of_pressure(job, rank)
    if sign is None and past.host and past.host.is_large:
        sign = "growth"
    if sign:
        return _ran_out(failure, heartbeat.host_memory, past, sign)
    if sample := heartbeat.host_memory:
        more = f"Nothing shows that host memory was short. {_last_sample(sample)}"
    else:
        more = "Its files have no count of host memory."
        if past.touched_bytes >= _MANY_PAGES_BYTES:
            more += (
                f" It touched {binary_size(past.touched_bytes)} of new pages in each step, which a "
                "leak would explain, but so would memory that it freed again."
            )
    return replace(failure, evidence=f"{failure.evidence} {more}", advice=WHO_KILLED)


def explain_error(failure: Failure, job: Job) -> Failure:
    """Explain an allocation on the host that failed."""
    assert failure.rank is not None
    sample = job.heartbeats[failure.rank].host_memory
    return _ran_out(failure, sample, _history(job, failure.rank), "error")


def _history(job: Job, rank: int) -> "History":
    # Imported here, since numpy takes longer to import than a plain `status` takes to run.
    from megatron.hotpath.analysis.failures import history

    return history.read(job, rank)


def _ran_out(failure: Failure, sample: HostMemory | None, past: "History", sign: _Sign) -> Failure:
    sentences = [failure.evidence]
    if past.host:
        sentences.append(f"Its host memory had grown {past.host.words}.")
    if sign == "kernel":
        sentences.append("Its cgroup counted a kill for lack of memory at that time.")
    if sample:
        sentences.append(_last_sample(sample))
    if sign == "growth":
        sentences.append(
            "No limit that we can read was reached, so a kill for memory is likely, but not proven."
        )
    figures = HostFigures(sign, bytes_per_step=past.host.bytes_per_step if past.host else None)
    if sample:
        figures = replace(figures, rank_bytes=sample.own, workers_bytes=sample.workers)
        figures = replace(figures, used_bytes=sample.used, limit_bytes=sample.limit)
    what = past.host.advice if past.host else _advice(failure, sample, past, sign)
    if sign == "growth":
        what += " `dmesg` on the node shows whether the kernel killed it."
    evidence = " ".join(sentences)
    return replace(failure, kind="host_memory", evidence=evidence, advice=what, memory=figures)


def _last_sample(sample: HostMemory) -> str:
    workers = f", its child processes {binary_size(sample.workers)}," if sample.workers else ""
    under = "cgroup's limit of" if sample.is_cgroup else "node's"
    return (
        f"At its last heartbeat it used {binary_size(sample.own)}{workers} and all processes "
        f"{binary_size(sample.used)} of the {under} {binary_size(sample.limit)}."
    )


def _advice(failure: Failure, sample: HostMemory | None, past: "History", sign: _Sign) -> str:
    more = advice.MORE_HOST_MEMORY if sample is None or sample.is_cgroup else "Use a larger node"
    if sign == "error" and sample and sample.used < sample.limit / 2:
        return "Most memory was free, so look at the size that this line asks for, and `ulimit -v`."
    if failure.phase in (Phase.CHECKPOINT.key, memory.LOADING):
        return (
            f"A checkpoint passes through host memory, on all of a node's ranks at once. {more}, "
            "or spread the model and the optimizer over more nodes."
        )
    if failure.phase == Phase.OFFLOAD.key:
        return (
            f"Offloading copies the state of all of a node's ranks to its host memory. {more}, "
            "offload less, or spread the model and the optimizer over more nodes."
        )
    if sample and 0 < _SUDDEN * past.host_bytes < sample.own + sample.workers:
        return (
            f"It used only {binary_size(past.host_bytes)} in step {past.last_step}, so look at "
            "what came after that: a very large sample, a callback, or a loop that does not end."
        )
    if sample and sample.workers > sample.own:
        ways = either(past.setup, table.FEWER_WORKERS, f"{more[0].lower()}{more[1:]}")
        return f"Its child processes hold most, so {ways}."
    return f"{more}, or keep less on the host: offloaded state, datasets in memory, loader workers."
