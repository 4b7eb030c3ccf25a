"""The traces of one job, read and given their ranks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from megatron.hotpath.analysis.sources.traces import unnamed
from megatron.hotpath.analysis.sources.traces.arrivals import Arrivals, compare_arrivals
from megatron.hotpath.analysis.sources.traces.files import find_traces
from megatron.hotpath.analysis.sources.traces.model import RankSummary
from megatron.hotpath.analysis.sources.traces.parallel import summarize_all
from megatron.hotpath.analysis.sources.traces.places import places
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.text import counted, name_numbers
from megatron.hotpath.formats.record import Start

NO_FILE_CALLS = (
    "no Python stacks, so file calls cannot be seen. Record them with "
    "--pytorch-profiler-collect-callstack (Megatron), with_stack=True (torch.profiler) or "
    "--trace=cuda,nvtx,osrt (nsys)"
)
_MOST_WARNINGS = 8  # of those about files


@dataclass(frozen=True)
class Job:
    summaries: list[RankSummary]  # by rank, with one for each file of a rank
    ranks: list[RankSummary]  # those that are judged together, one for each rank
    starts: list[Start]  # their places
    arrivals: list[Arrivals]
    warnings: list[str]


def load_job(paths: Iterable[str | Path]) -> Job:
    files = find_traces(paths)
    summaries, warnings = _read(files, frozenset())
    if (comm := unnamed.find(summaries)) and all(path.is_file() for path in files):
        summaries, warnings = _read(files, comm)
    ranks = _one_each(summaries, warnings)
    starts = places(ranks)
    warnings = [*_rank_warnings(summaries), *_few([*warnings, *_file_warnings(summaries)])]
    return Job(summaries, ranks, starts, compare_arrivals(ranks, starts), warnings)


def _read(files: Mapping[Path, bool], comm: frozenset[int]) -> tuple[list[RankSummary], list[str]]:
    results = summarize_all(files, comm)
    problems = [result for result in results if isinstance(result, str)]
    summaries = [summary for result in results if isinstance(result, list) for summary in result]
    if not summaries:
        others = f" (and {len(problems) - 1} more like it)" if problems[1:] else ""
        raise UsageError(problems[0] + others)
    taken = {summary.rank for summary in summaries if summary.rank_known}
    free = (rank for rank in count() if rank not in taken)
    summaries = [s if s.rank_known else replace(s, rank=next(free)) for s in summaries]
    summaries.sort(key=lambda summary: summary.rank)
    return summaries, [f"left out: {problem}" for problem in problems]


def _one_each(summaries: Sequence[RankSummary], warnings: list[str]) -> list[RankSummary]:
    """A profiler that repeats leaves several files of a rank. The latest is past any warm-up."""
    marked = [summary for summary in summaries if summary.has_steps] or summaries
    latest = {s.rank: s for s in sorted(marked, key=lambda summary: summary.steps[-1].number)}
    if len(latest) < len(summaries):
        warnings.append(
            f"the findings are from {len(latest)} of the {len(summaries)} traces: each rank's "
            "latest, and only those with step markers if any has them"
        )
    return [latest[rank] for rank in sorted(latest)]


def _few(warnings: list[str]) -> list[str]:
    more = len(warnings) - _MOST_WARNINGS
    return warnings[:_MOST_WARNINGS] + [f"and {more:,} more like these"] * (more > 0)


def _lacks(summary: RankSummary) -> list[str]:
    lacks = {
        f"{counted(summary.lost_kernels, 'kernel')} that the host launched "
        f"{'is' if summary.lost_kernels == 1 else 'are'} missing, or without a time. The GPU's "
        "idle time is unknown there, and nothing is blamed on it": summary.lost_kernels,
        "no step markers, so figures are for the whole trace": not summary.has_steps,
        "no device events, so GPU time and waits cannot be told": not summary.device,
        "no host operators, so phases and call sites cannot be told": not summary.has_operators,
        NO_FILE_CALLS: not summary.shows_files,
    }
    return [note for note, applies in lacks.items() if applies]


def _rank_warnings(summaries: Sequence[RankSummary]) -> list[str]:
    warnings = []
    if guessed := [summary for summary in summaries if not summary.rank_known]:
        others = len({summary.file for summary in guessed}) - 1
        ranks = name_numbers("rank", (summary.rank for summary in guessed))
        shown = f"it is shown as {ranks}"
        if guessed[1:]:
            shown = f"the processes are shown as {ranks}, in the order of their files and ids"
        more = f", nor do {others} more" * bool(others)
        warnings.append(f"{guessed[0].file} names no rank{more}; {shown}")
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
        for warning in (*summary.warnings, *_lacks(summary)):
            about[warning].append(summary)
    return [
        f"{name_numbers('rank', (s.rank for s in group)) if group[1:] else group[0].file.name}: "
        f"{warning}"
        for warning, group in sorted(about.items(), key=lambda item: -len(item[1]))
    ]
