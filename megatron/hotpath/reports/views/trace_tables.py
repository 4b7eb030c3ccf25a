"""The tables of `hotpath trace`. For a large job they show the worst ranks and the median one."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from megatron.hotpath.analysis.sources.traces.arrivals import Arrivals
from megatron.hotpath.analysis.sources.traces.summary import CallSite, DeviceTime, Gap, RankSummary
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.reports import Table
from megatron.hotpath.reports.document import Cell

_MAX_STEP_ROWS = 48
_MAX_RANKS = 16  # up to this many, every rank is shown
_WORST = 4
_MAX_SITES = 8
_MAX_GAPS = 5
_MAX_FRAMES = 14
_MAX_NAME = 160


def details(summaries: Sequence[RankSummary], arrivals: Sequence[Arrivals]) -> list[Table]:
    return [
        _sites("File calls", summaries, lambda s: [c for c in s.file_calls if not c.background]),
        _sites(
            "File calls on background threads, which do not hold up the step",
            summaries,
            lambda s: [call for call in s.file_calls if call.background],
        ),
        _sites("Host waits", summaries, lambda s: s.host_waits),
        _gaps(summaries),
        _stalls(summaries),
        _arrivals(arrivals),
    ]


class _Selection[T](NamedTuple):
    rows: list[T]
    note: str


def _worst_and_median[T](worst_first: list[T]) -> _Selection[T]:
    """Return all rows, or for a large job the worst few and the median with a note that says so."""
    if len(worst_first) <= _MAX_RANKS:
        return _Selection(worst_first, "")
    note = f" The worst {_WORST}, and then the median; --json has all {len(worst_first):,}."
    return _Selection([*worst_first[:_WORST], worst_first[len(worst_first) // 2]], note)


def steps(summaries: Sequence[RankSummary]) -> Table:
    def device_cells(time: DeviceTime | None) -> list[Cell]:
        if not any_device:
            return []
        if time is None:
            return [None] * 4
        return [us / 1e3 for us in (time.span_us, time.busy_us, time.idle_us, time.exposed_comm_us)]

    any_device = any(summary.device for summary in summaries)
    every_step = sum(len(summary.steps) for summary in summaries) <= _MAX_STEP_ROWS
    rows: list[list[Cell]] = []
    note = "" if every_step else "--json has every step."
    if len(summaries) > _MAX_RANKS:
        every_step = False
        summaries, note = _worst_and_median(sorted(summaries, key=_own_us, reverse=True))
        note = f"Ranks are ordered by their own time, without waits.{note}"
    for summary in summaries:
        if every_step and summary.has_steps:
            rows += [
                [summary.rank, str(step.number), step.total_us / 1e3, *device_cells(step.device)]
                for step in summary.steps
            ]
        if not (every_step and summary.has_steps and len(summary.steps) == 1):
            host_ms = sum(step.total_us for step in summary.steps) / 1e3
            rows.append([summary.rank, "all", host_ms, *device_cells(summary.device)])
    columns = ["Rank", "Step", "Host", "Device span", "Busy", "Idle", "Exposed comm"]
    return Table("Steps (ms)", columns if any_device else columns[:3], rows, note)


def _own_us(summary: RankSummary) -> float:
    return fmean(sum(step.work.own_us.values()) for step in summary.steps)


def _sites(
    title: str, summaries: Sequence[RankSummary], sites_of: Callable[[RankSummary], list[CallSite]]
) -> Table:
    """List the costliest call sites, with one row for all ranks that share a stack."""
    by_site: dict[object, list[tuple[int, CallSite]]] = defaultdict(list)
    for summary in summaries:
        for site in sites_of(summary):
            by_site[site.stack, site.phase, site.background].append((summary.rank, site))
    groups = sorted(by_site.values(), key=lambda group: -max(site.total_us for _, site in group))
    rows: list[list[Cell]] = []
    for group in groups[:_MAX_SITES]:
        site = max((site for _, site in group), key=lambda site: site.total_us)
        lines = _stack_lines(site, _MAX_FRAMES)
        if site.known:
            lines.append(f"= {site.known.purpose} {site.known.advice}")
        ranks = name_numbers("rank", (rank for rank, _ in group)).partition(" ")[2]
        phase = "background" if site.background else site.phase
        rows.append([ranks, site.count, site.total_us / 1e3, phase, "\n".join(lines)])
    note = "Count and time are for the whole file, on the rank that spent longest."
    note += _more(groups, _MAX_SITES)
    return Table(title, ["Ranks", "Count", "ms", "Phase", "Stack, outermost first"], rows, note)


def _gaps(summaries: Sequence[RankSummary]) -> Table:
    gaps = [(summary.rank, gap) for summary in summaries for gap in summary.gaps]
    gaps.sort(key=lambda pair: -pair[1].duration_us)
    rows: list[list[Cell]] = [
        [
            rank,
            gap.step,
            gap.at_us / 1e3,
            gap.duration_us / 1e3,
            gap.starved_us / 1e3,
            gap.phase,
            "\n".join(_stack_lines(gap, 4)) or "no single recorded call",
        ]
        for rank, gap in gaps[:_MAX_GAPS]
    ]
    columns = ["Rank", "Step", "At ms", "Idle ms", "Nothing queued", "Phase", "The host was in"]
    return Table("Longest GPU gaps", columns, rows)


def _stalls(summaries: Sequence[RankSummary]) -> Table:
    stalls = [
        (summary, what, stall)
        for summary in summaries
        for what, stall in (
            ("loader", summary.loader),
            ("GC", summary.gc),
            ("allocator", summary.allocator),
        )
        if stall.count
    ]
    stalls, note = _worst_and_median(sorted(stalls, key=lambda entry: -entry[2].total_us))
    rows: list[list[Cell]] = [
        [
            summary.rank,
            what,
            stall.count,
            stall.total_us / 1e3,
            100 * stall.total_us / summary.steps_us,
            stall.longest_us / 1e3,
            stall.cost_us / 1e3 if summary.device else None,
        ]
        for summary, what, stall in stalls
    ]
    columns = ["Rank", "In", "Calls", "ms", "% of steps", "Longest ms", "GPU idle ms"]
    return Table("Loader, GC and allocator", columns, rows, note.strip())


def _arrivals(arrivals: Sequence[Arrivals]) -> Table:
    latest_first, more = _worst_and_median(
        sorted(arrivals, key=lambda r: -fmean(s.late_us for s in r.judged))
    )
    rows: list[list[Cell]] = [
        [
            rank.rank,
            sum(step.collectives for step in rank.judged),
            sum(step.last_at for step in rank.judged),
            fmean(step.in_comm_us for step in rank.judged) / 1e3,
            fmean(step.late_us for step in rank.judged) / 1e3,
        ]
        for rank in latest_first
    ]
    columns = ["Rank", "Collectives", "Came last", "In them, ms a step", "Late by, ms a step"]
    note = (
        "The others wait for the rank that spends least time in the collectives. "
        "The first step is left out if there are more."
    )
    return Table("Arrival at collectives", columns, rows, note + more)


def _stack_lines(place: CallSite | Gap, limit: int) -> list[str]:
    """Return the innermost frames of the stack, in at most `limit` lines."""
    lines = [name if len(name) <= _MAX_NAME else f"{name[:_MAX_NAME]}..." for name in place.stack]
    if len(lines) <= limit:
        return lines
    # An autograd node at the top is worth keeping. The script's first frame is not.
    top = [] if place.starts_in_python else lines[:1]
    return [*top, "...", *lines[len(top) + 1 - limit :]]


def _more(items: Sequence[object], shown: int) -> str:
    return f" --json has {len(items) - shown:,} more." if len(items) > shown else ""
