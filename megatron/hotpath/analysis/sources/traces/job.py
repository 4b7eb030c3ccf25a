"""The traces of one job, read and given their ranks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from megatron.hotpath.analysis.sources.traces.files import find_traces
from megatron.hotpath.analysis.sources.traces.model import RankSummary
from megatron.hotpath.analysis.sources.traces.parallel import summarize_all
from megatron.hotpath.analysis.sources.traces.summary import NO_STACKS
from megatron.hotpath.analysis.step_times import StepTimes
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.text import name_numbers

_BEHIND = 1.1


@dataclass(frozen=True)
class Job:
    summaries: list[RankSummary]  # by rank
    warnings: list[str]


def load_job(paths: Iterable[str | Path]) -> Job:
    results = summarize_all(find_traces(paths))
    problems = [result for result in results if isinstance(result, str)]
    summaries = [result for result in results if isinstance(result, RankSummary)]
    if not summaries:
        others = f" (and {len(problems) - 1} more like it)" if problems[1:] else ""
        raise UsageError(problems[0] + others)
    warnings = [f"left out: {problem}" for problem in problems]

    taken = {summary.rank for summary in summaries if summary.rank_known}
    free = (rank for rank in count() if rank not in taken)
    summaries = [s if s.rank_known else replace(s, rank=next(free)) for s in summaries]
    summaries.sort(key=lambda summary: summary.rank)
    return Job(summaries, [*warnings, *_rank_warnings(summaries), *_file_warnings(summaries)])


def load_steps(paths: Iterable[str | Path]) -> StepTimes:
    """Step and phase times, for `hotpath compare`."""
    job = load_job(paths)
    rows: dict[tuple[int, int], tuple[float, dict[str, float]]] = {}
    for summary in job.summaries:
        if not summary.has_steps:
            raise UsageError(
                f"{summary.file} has no step markers, so its steps cannot be compared; "
                "record it with a profiler schedule and profiler.step()"
            )
        for step in summary.steps:
            if (summary.rank, step.number) in rows:
                raise UsageError(
                    f"{summary.file} repeats step {step.number} of rank {summary.rank}; "
                    "give the traces of one run on each side"
                )
            rows[summary.rank, step.number] = step.in_ms()
    warnings = [w for w in job.warnings if not w.endswith(NO_STACKS)]
    steps = [step for summary in job.summaries for step in summary.steps]
    if sum(s.elapsed_us for s in steps) > _BEHIND * sum(s.total_us for s in steps):
        warnings.append(
            "the GPU runs behind the host, so the step is timed to its last kernel, and is longer "
            "than its phases, which are the host's"
        )
    return replace(StepTimes.from_rows(rows, warnings), figures=_calls(job.summaries, len(rows)))


def _calls(summaries: Sequence[RankSummary], steps: int) -> dict[str, float]:
    """Per rank and step. Without stacks a trace shows no file call, and without a GPU no wait."""
    sites = {}
    if all(summary.has_stacks for summary in summaries):
        sites["file_calls"] = [site for summary in summaries for site in summary.file_calls]
    if all(summary.device for summary in summaries):
        sites["host_waits"] = [site for summary in summaries for site in summary.host_waits]
    return {
        name: sum(site.count_in_steps for site in found if not site.background) / max(steps, 1)
        for name, found in sites.items()
    }


def _rank_warnings(summaries: Sequence[RankSummary]) -> list[str]:
    warnings = [
        f"{summary.file} names no rank; it is shown as rank {summary.rank}"
        for summary in summaries
        if not summary.rank_known
    ]
    files = Counter(summary.rank for summary in summaries)
    if repeated := [rank for rank in files if files[rank] > 1]:
        warnings.append(f"{name_numbers('rank', repeated)}: several files, each shown by itself")
    world_size = max(summary.world_size or 0 for summary in summaries)
    if 1 < len(files) < world_size:
        warnings.append(
            f"only {len(files)} of the job's {world_size} ranks are here, "
            "so the rank that holds up the rest may be missing"
        )
    return warnings


def _file_warnings(summaries: Sequence[RankSummary]) -> list[str]:
    """Each warning once, with the files that it is about."""
    about: dict[str, list[RankSummary]] = defaultdict(list)
    for summary in summaries:
        for warning in summary.warnings:
            about[warning].append(summary)
    return [
        f"{name_numbers('rank', (s.rank for s in group)) if group[1:] else group[0].file.name}: "
        f"{warning}"
        for warning, group in about.items()
    ]
