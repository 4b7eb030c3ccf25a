"""Words and arranges the result of `hotpath trace`."""

import shlex
from collections.abc import Sequence

from megatron.hotpath.analysis.results.trace import MarkedSteps, TraceResult
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.reports import Document, HeatMap, StepChart
from megatron.hotpath.reports.views import budget, trace_tables
from megatron.hotpath.reports.views.trace_json import to_data

_NO_FINDING = {
    "findings": "",
    "incomplete": "No finding in what could be read; see the warnings.",
    "waits_unseen": "No finding, but these traces show no kernel and no collective, so a rank that "
    "waits looks like one that works. `hotpath report` tells them apart, from the step record.",
    "warnings": "No cause recurs, but see the warnings.",
    "gpu_shared": "No single cause stands out, yet the GPU is idle for {idle:.0%} of its span. "
    "Its longest gaps had work queued, so look for another process on that GPU.",
    "gpu_starved": "No single cause stands out, yet the GPU is idle for {idle:.0%} of its span. "
    "The host does not keep it fed, and the profiler slows the host: see the longest gaps.",
    "healthy": "Nothing stands out in what these traces recorded.",
}


def describe(result: TraceResult, paths: Sequence[str], page: str | None) -> Document:
    """Return the document. `paths` and `page` are the user's arguments, for the next command."""
    tables = [trace_tables.steps(result.summaries)]
    if result.budget:
        tables.append(budget.table(result.budget))
    details = [
        *budget.pipeline_tables(result.pipeline),
        *trace_tables.details(result.summaries, result.arrivals),
    ]
    steps = result.marked_steps
    return Document(
        title="hotpath trace",
        summary=_summary(result),
        tables=tables,
        findings=result.findings,
        healthy=_NO_FINDING[result.verdict].format(idle=result.gpu_idle_share),
        details=[table for table in details if table.rows],
        warnings=result.warnings,
        budget=budget.bar(result.budget) if result.budget else None,
        tracks=budget.pipeline_tracks(result.pipeline),
        timeline=_timeline(steps) if steps else None,
        heat_map=_heat_map(steps) if steps else None,
        next_command=_next_command(result, paths, page),
        data=to_data(result),
    )


def _summary(result: TraceResult) -> str:
    files = str(result.summaries[0].file)
    if others := len({summary.file for summary in result.summaries}) - 1:
        files += f" and {others} more"
    ranks = name_numbers("rank", (summary.rank for summary in result.summaries))
    marked = result.marked_steps
    steps = name_numbers("step", marked.steps) if marked else "no step markers"
    text = f"{files}: {ranks}, {steps}."
    if result.warm_up_steps:
        text += f" Not judged, as warm-up: {name_numbers('step', result.warm_up_steps)}."
    return text


def _timeline(marked: MarkedSteps) -> StepChart:
    return StepChart("Host time by phase, mean of the ranks", marked.steps, marked.phase_ms_by_step)


def _heat_map(marked: MarkedSteps) -> HeatMap:
    if marked.own_ms is None:
        return HeatMap("Step time", marked.ranks, marked.steps, marked.step_ms)
    title = "Each rank's own time: the job's step less the rank's time in collectives"
    return HeatMap(title, marked.ranks, marked.steps, marked.own_ms)


def _next_command(result: TraceResult, paths: Sequence[str], page: str | None) -> str:
    if result.patches:
        return "hotpath patches"
    if page is None:
        return shlex.join(["hotpath", "trace", *paths, "--html", "trace.html"])
    return f"hotpath compare {shlex.quote(paths[0])} OTHER_TRACE"
