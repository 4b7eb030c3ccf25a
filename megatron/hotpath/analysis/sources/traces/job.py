"""Reads the traces of one job, gives each its rank, and warns of what they lack."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from megatron.hotpath.analysis.sources.traces import unknown_comm
from megatron.hotpath.analysis.sources.traces.arrivals import Arrivals, compare_arrivals
from megatron.hotpath.analysis.sources.traces.files import find_traces
from megatron.hotpath.analysis.sources.traces.loading import summarize_all
from megatron.hotpath.analysis.sources.traces.summary import RankSummary
from megatron.hotpath.analysis.sources.traces.topology import rank_starts
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.text import counted, name_numbers
from megatron.hotpath.formats.record import Start

_NO_FILE_CALLS = (
    "no Python stacks, so file calls cannot be seen. Record them with "
    "--pytorch-profiler-collect-callstack (Megatron), with_stack=True (torch.profiler) or "
    "--trace=cuda,nvtx,osrt (nsys)"
)
_MOST_WARNINGS = 8  # about single files


@dataclass(frozen=True)
class TracedJob:
    summaries: list[RankSummary]  # one for each file or process, ordered by rank
    ranks: list[RankSummary]  # the summaries that are judged together, one for each rank
    starts: list[Start]  # the place of each of `ranks` in the job
    arrivals: list[Arrivals]
    warnings: list[str]


class _Loaded(NamedTuple):
    summaries: list[RankSummary]
    warnings: list[str]


def load_job(paths: Iterable[str | Path], *, warn_of_file_calls: bool = True) -> TracedJob:
    """Read the traces at `paths`.

    With `warn_of_file_calls`, a trace that cannot show file calls gets a warning. The files are
    read a second time if comparing the ranks reveals communication kernels with unknown names.
    """
    files = find_traces(paths)
    summaries, warnings = _read(files, frozenset())
    if (comm_kernels := unknown_comm.find(summaries)) and all(path.is_file() for path in files):
        summaries, warnings = _read(files, comm_kernels)
    ranks = _latest_of_each_rank(summaries, warnings)
    starts = rank_starts(ranks)
    warnings += _file_warnings(summaries, warn_of_file_calls)
    warnings = [*_rank_warnings(summaries), *_at_most_a_few(warnings)]
    return TracedJob(summaries, ranks, starts, compare_arrivals(ranks, starts), warnings)


def _read(files: Mapping[Path, bool], comm_kernels: frozenset[int]) -> _Loaded:
    results = summarize_all(files, comm_kernels)
    problems = [result for result in results if isinstance(result, str)]
    summaries = [summary for result in results if isinstance(result, list) for summary in result]
    if not summaries:
        others = f" (and {len(problems) - 1} more like it)" if problems[1:] else ""
        raise UsageError(problems[0] + others)
    taken = {summary.rank for summary in summaries if summary.rank_known}
    free = (rank for rank in count() if rank not in taken)
    summaries = [s if s.rank_known else replace(s, rank=next(free)) for s in summaries]
    summaries.sort(key=lambda summary: summary.rank)
    return _Loaded(summaries, [f"left out: {problem}" for problem in problems])


def _latest_of_each_rank(
    summaries: Sequence[RankSummary], warnings: list[str]
) -> list[RankSummary]:
    """Return one summary for each rank.

    A profiler that repeats leaves several files for a rank, and the latest is past any warm-up.
    """
    marked = [summary for summary in summaries if summary.has_steps] or summaries
    latest = {s.rank: s for s in sorted(marked, key=lambda summary: summary.steps[-1].number)}
    if len(latest) < len(summaries):
        warnings.append(
            f"the findings are from {len(latest)} of the {len(summaries)} traces: each rank's "
            "latest, and only those with step markers if any has them"
        )
    return [latest[rank] for rank in sorted(latest)]


def _at_most_a_few(warnings: list[str]) -> list[str]:
    more = len(warnings) - _MOST_WARNINGS
    return [*warnings[:_MOST_WARNINGS], f"and {more:,} more like these"] if more > 0 else warnings


def _lacks(summary: RankSummary, warn_of_file_calls: bool) -> list[str]:
    lacks = {
        f"{counted(summary.lost_kernels, 'kernel')} that the host launched "
        f"{'is' if summary.lost_kernels == 1 else 'are'} missing, or without a time. The GPU's "
        "idle time is unknown there, and nothing is blamed on it": summary.lost_kernels,
        "no step markers, so figures are for the whole trace": not summary.has_steps,
        "no device events, so GPU time and waits cannot be told": not summary.device,
        "no host operators, so phases and call sites cannot be told": not summary.has_operators,
        _NO_FILE_CALLS: warn_of_file_calls and not summary.shows_files,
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
        more = f", nor do {others} more" if others else ""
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


def _file_warnings(summaries: Sequence[RankSummary], warn_of_file_calls: bool) -> list[str]:
    """Return each warning once, naming the files or ranks that it is about."""
    about: dict[str, list[RankSummary]] = defaultdict(list)
    for summary in summaries:
        for warning in (*summary.warnings, *_lacks(summary, warn_of_file_calls)):
            about[warning].append(summary)
    return [
        f"{name_numbers('rank', (s.rank for s in group)) if group[1:] else group[0].file.name}: "
        f"{warning}"
        for warning, group in sorted(about.items(), key=lambda item: -len(item[1]))
    ]
