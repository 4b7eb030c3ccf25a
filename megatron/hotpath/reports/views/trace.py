"""The document that `hotpath trace` shows."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean

from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.analysis.sources.traces import names
from megatron.hotpath.analysis.sources.traces.model import CallSite, DeviceTime, RankSummary
from megatron.hotpath.analysis.traces.arrivals import Arrivals
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.reports import Document, Table
from megatron.hotpath.reports.document import Cell
from megatron.hotpath.reports.views import trace_charts
from megatron.hotpath.reports.views.trace_json import to_data

_MAX_STEP_ROWS = 48
_MAX_ROWS = 16
_MAX_SITES = 8
_MAX_GAPS = 5
_MAX_FRAMES = 14
_MAX_NAME = 160
_MOSTLY_IDLE = 0.3


def describe(
    summaries: Sequence[RankSummary],
    arrivals: Sequence[Arrivals],
    findings: Sequence[Finding],
    warnings: Sequence[str],
    next_: str,
) -> Document:
    details = [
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
    ranks = name_numbers("rank", (summary.rank for summary in summaries))
    steps = [step.number for s in summaries if s.has_steps for step in s.steps]
    where = summaries[0].file
    return Document(
        title="hotpath trace",
        summary=f"{where}{f' and {len(summaries) - 1} more' if summaries[1:] else ''}: {ranks}, "
        f"{name_numbers('step', steps) if steps else 'no step markers'}.",
        tables=[_steps(summaries)],
        findings=findings,
        healthy=_healthy(summaries),
        details=[table for table in details if table.rows],
        warnings=warnings,
        timeline=trace_charts.timeline(summaries),
        heat_map=trace_charts.heat_map(summaries, arrivals),
        next_command=next_,
        data=to_data(summaries, arrivals),
    )


def unchecked(
    causes: Sequence[str], summaries: Sequence[RankSummary], arrivals: Sequence[Arrivals]
) -> list[str]:
    stacks = any(summary.has_stacks for summary in summaries)
    device = any(summary.device for summary in summaries)
    visible = {
        **dict.fromkeys(("file_io", "checkpoint"), stacks),
        **dict.fromkeys(("host_sync", "exposed_comm", "allocator"), device),
        **dict.fromkeys(("straggler", "stage_imbalance"), bool(arrivals)),
        "gc": stacks or any(summary.gc.count for summary in summaries),
        "data_wait": any(summary.loader.count for summary in summaries),
    }
    return [
        f"--fail-on {cause} checks nothing: these traces cannot show it"
        for cause in causes
        if not visible.get(cause)
    ]


def next_command(paths: Sequence[str], page: str | None, findings: Sequence[Finding]) -> str:
    if any("`hotpath patches`" in finding.advice for finding in findings):
        return "hotpath patches"
    if page is None:
        return shlex.join(["hotpath", "trace", *paths, "--html", "trace.html"])
    return f"hotpath compare {shlex.quote(paths[0])} OTHER_TRACE"


def _steps(summaries: Sequence[RankSummary]) -> Table:
    def device_cells(time: DeviceTime | None) -> list[Cell]:
        if not any_device:
            return []
        if time is None:
            return [None] * 4
        return [us / 1e3 for us in (time.span_us, time.busy_us, time.idle_us, time.exposed_comm_us)]

    any_device = any(summary.device for summary in summaries)
    every_step = sum(len(summary.steps) for summary in summaries) <= _MAX_STEP_ROWS
    rows: list[list[Cell]] = []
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
    note = "" if every_step else "--json has every step."
    return Table("Steps (ms)", columns if any_device else columns[:3], rows, note)


def _sites(
    title: str, summaries: Sequence[RankSummary], of: Callable[[RankSummary], list[CallSite]]
) -> Table:
    alike: dict[object, list[tuple[int, CallSite]]] = defaultdict(list)
    for summary in summaries:
        for site in of(summary):
            alike[site.stack, site.phase, site.background].append((summary.rank, site))
    groups = sorted(alike.values(), key=lambda group: -max(site.total_us for _, site in group))
    rows: list[list[Cell]] = []
    for group in groups[:_MAX_SITES]:
        site = max((site for _, site in group), key=lambda site: site.total_us)
        lines = _shorten(site.stack, _MAX_FRAMES)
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
            gap.phase,
            "\n".join(_shorten(gap.stack, 4)) or "no one recorded call",
        ]
        for rank, gap in gaps[:_MAX_GAPS]
    ]
    columns = ["Rank", "Step", "At ms", "Idle ms", "Phase", "The host was in"]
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
    stalls.sort(key=lambda entry: -entry[2].total_us)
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
        for summary, what, stall in stalls[:_MAX_ROWS]
    ]
    columns = ["Rank", "In", "Calls", "ms", "% of steps", "Longest ms", "GPU idle ms"]
    return Table("Loader, GC and allocator", columns, rows, _more(stalls, _MAX_ROWS).strip())


def _arrivals(arrivals: Sequence[Arrivals]) -> Table:
    latest_first = sorted(arrivals, key=lambda rank: -fmean(s.late_us for s in rank.judged))
    rows: list[list[Cell]] = [
        [
            rank.rank,
            sum(step.collectives for step in rank.judged),
            sum(step.last_at for step in rank.judged),
            fmean(step.in_comm_us for step in rank.judged) / 1e3,
            fmean(step.late_us for step in rank.judged) / 1e3,
        ]
        for rank in latest_first[:_MAX_ROWS]
    ]
    columns = ["Rank", "Collectives", "Came last", "In them, ms a step", "Late by, ms a step"]
    note = (
        "The others wait for the rank that spends least time in the collectives. "
        "The first step is left out if there are more."
    )
    return Table("Arrival at collectives", columns, rows, note + _more(arrivals, _MAX_ROWS))


def _healthy(summaries: Sequence[RankSummary]) -> str:
    shares = [
        s.device.idle_us / s.device.span_us for s in summaries if s.device and s.device.span_us
    ]
    if not shares or fmean(shares) < _MOSTLY_IDLE:
        return "Nothing stands out in what these traces recorded."
    return (
        f"No single cause stands out, yet the GPU is idle for {fmean(shares):.0%} of its span: the "
        "host does not keep it fed. See the longest gaps; if they are all short, larger "
        "micro-batches or CUDA graphs would help. The profiler itself slows the host."
    )


def _shorten(stack: Sequence[str], limit: int) -> list[str]:
    lines = [name if len(name) <= _MAX_NAME else f"{name[:_MAX_NAME]}..." for name in stack]
    if len(lines) <= limit:
        return lines
    # An autograd node at the top says more than the script's first frame would.
    top = [] if names.frame(stack[0]) else lines[:1]
    return [*top, "...", *lines[len(top) + 1 - limit :]]


def _more(items: Sequence[object], shown: int) -> str:
    return f" --json has {len(items) - shown:,} more." if len(items) > shown else ""
