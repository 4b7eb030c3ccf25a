"""The document that `hotpath trace` shows."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from megatron.hotpath.analysis.diagnosis.calls import Calls
from megatron.hotpath.analysis.diagnosis.diagnose import diagnose
from megatron.hotpath.analysis.diagnosis.floors import RECURRING
from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.analysis.sources.traces.as_run import as_run
from megatron.hotpath.analysis.sources.traces.job import Job
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.reports import Document, Shares
from megatron.hotpath.reports.views import report_tables, trace_charts, trace_tables
from megatron.hotpath.reports.views.trace_json import to_data

_MOSTLY_IDLE = 0.3


def describe(job: Job, paths: Sequence[str], page: str | None, failing: Sequence[str]) -> Document:
    """`failing` is --fail-on."""
    summaries, run, marked = job.summaries, as_run(job), job.ranks[0].has_steps
    calls = Calls(run, job.ranks)
    diagnosis = diagnose(run, calls.suspects)
    findings = [f if marked else replace(f, ms_per_step=None) for f in diagnosis.findings]
    pipelines = diagnosis.pipelines
    details = [
        *report_tables.stages(pipelines, diagnosis),
        *trace_tables.details(summaries, job.arrivals),
    ]
    ranks = name_numbers("rank", (summary.rank for summary in summaries))
    steps = [step.number for s in summaries if s.has_steps for step in s.steps]
    others = len({summary.file for summary in summaries}) - 1
    early = f" Not judged, as warm-up: {name_numbers('step', run.warm_up)}." * bool(run.warm_up)
    return Document(
        title="hotpath trace",
        summary=f"{summaries[0].file}{f' and {others} more' * bool(others)}: {ranks}, "
        f"{name_numbers('step', steps) if steps else 'no step markers'}.{early}",
        tables=[trace_tables.steps(summaries), *[report_tables.budget(diagnosis)] * marked],
        findings=findings,
        healthy=_healthy(job, run, [*calls.warnings, *diagnosis.warnings]),
        details=[table for table in details if table.rows],
        warnings=[
            *job.warnings,
            *calls.warnings,
            *diagnosis.warnings,
            *_unchecked(failing, job, run),
        ],
        budget=Shares("The budget of the mean step", diagnosis.budget) if marked else None,
        tracks=report_tables.pipeline(pipelines) if pipelines else None,
        timeline=trace_charts.timeline(summaries),
        heat_map=trace_charts.heat_map(summaries, job.arrivals),
        next_command=_next_command(paths, page, findings),
        data={
            **to_data(summaries, job.arrivals),
            "warm_up_steps": run.warm_up,
            "ideal_step_ms": diagnosis.budget["ideal"] if marked else None,
            "budget": diagnosis.budget if marked else None,
            "stages": pipelines.stages if pipelines else [],
            "predictions": diagnosis.predictions,
        },
    )


def _unchecked(causes: Sequence[str], job: Job, run: Run) -> list[str]:
    summaries, steps = job.ranks, len(run.steps)
    stacks = any(summary.has_stacks for summary in summaries)
    peers = run.coupled and len(run.ranks) > 1
    visible = {
        "file_io": any(summary.shows_files for summary in summaries),
        "checkpoint": stacks or any(summary.has_labels for summary in summaries),
        **dict.fromkeys(("host_sync", "exposed_comm", "allocator"), run.on_device),
        "launch_bound": run.on_device and steps + 1 >= RECURRING,
        "straggler": peers,
        "uneven_work": peers and steps > 1,
        "stage_imbalance": len({start.stage for start in run.starts}) > 1,
        "pipeline_bubble": run.starts[0].stages > 1,
        "gc": stacks or any(summary.gc.count for summary in summaries),
        "data_wait": any(summary.loader.count for summary in summaries),
        **dict.fromkeys(("periodic_stall", "slowdown"), steps >= 16),
        "unexplained": True,
    }
    return [
        f"--fail-on {cause} checks nothing: these traces cannot show it"
        for cause in causes
        if not visible.get(cause)
    ]


def _next_command(paths: Sequence[str], page: str | None, findings: Sequence[Finding]) -> str:
    if any("`hotpath patches`" in finding.advice for finding in findings):
        return "hotpath patches"
    if page is None:
        return shlex.join(["hotpath", "trace", *paths, "--html", "trace.html"])
    return f"hotpath compare {shlex.quote(paths[0])} OTHER_TRACE"


def _healthy(job: Job, run: Run, doubts: Sequence[str]) -> str:
    if any(summary.lost_kernels or summary.cut for summary in job.summaries):
        return "No finding in what could be read; see the warnings."
    if run.starts[0].world_size > 1 and not (run.on_device or run.coupled):
        return (
            "No finding, but these traces show no kernel and no collective, so a rank that waits "
            "looks like one that works. `hotpath report` tells them apart, from the step record."
        )
    if doubts:
        return "No cause recurs, but see the warnings."
    devices = [summary.device for summary in job.summaries if summary.device]
    shares = [device.idle_us / device.span_us for device in devices if device.span_us]
    if not shares or fmean(shares) < _MOSTLY_IDLE:
        return "Nothing stands out in what these traces recorded."
    gaps = [gap for summary in job.summaries for gap in summary.gaps]
    if 2 * sum(gap.starved_us for gap in gaps) < sum(gap.duration_us for gap in gaps):
        why = "Its longest gaps had work queued, so look for another process on that GPU."
    else:
        why = (
            "The host does not keep it fed, and the profiler slows the host: see the longest gaps."
        )
    idle = f"the GPU is idle for {fmean(shares):.0%} of its span"
    return f"No single cause stands out, yet {idle}. {why}"
