"""The result of `hotpath trace`: the verdict, findings and figures of one job's traces."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Literal

import msgspec
import numpy as np

from megatron.hotpath.analysis.diagnosis.call_sites import CallSiteCauses
from megatron.hotpath.analysis.diagnosis.diagnose import Budget, diagnose
from megatron.hotpath.analysis.diagnosis.thresholds import MIN_RECURRENCES, MOSTLY_IDLE
from megatron.hotpath.analysis.diagnosis.traced_compiles import TracedCompiles
from megatron.hotpath.analysis.diagnosis.trends import MIN_STEPS_FOR_A_TREND
from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.analysis.grids import Grid, Series
from megatron.hotpath.analysis.model.predictions import PipelineSummary
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.analysis.sources.traces import captured
from megatron.hotpath.analysis.sources.traces.arrivals import Arrivals
from megatron.hotpath.analysis.sources.traces.as_run import as_run
from megatron.hotpath.analysis.sources.traces.host_run import host_run
from megatron.hotpath.analysis.sources.traces.job import TracedJob, load_job
from megatron.hotpath.analysis.sources.traces.summary import RankSummary

type TraceVerdict = Literal[
    "findings",
    # The others have no finding.
    "incomplete",  # a file is cut short, or kernels are missing from it
    "waits_unseen",  # with no kernel and no collective, waiting looks like working
    "warnings",  # something was slow once, or could not be judged
    "gpu_shared",  # the GPU is often idle although work is queued
    "gpu_starved",  # the GPU is often idle with nothing queued
    "healthy",
]


@dataclass(frozen=True)
class MarkedSteps:
    """The times of all marked steps, warm-up included, on the host's clock."""

    ranks: Sequence[int]
    steps: Sequence[int]
    phase_ms_by_step: dict[str, Series]  # the mean over ranks
    step_ms: Grid
    own_ms: Grid | None  # the job's step less the rank's collectives; None with no collectives


@dataclass(frozen=True)
class TraceResult:
    verdict: TraceVerdict
    findings: list[Finding]  # costliest first
    warnings: list[str]
    patches: list[str]  # the names of the patches that would remove a finding
    gpu_idle_share: float | None  # of the GPU's span, as the mean over ranks
    warm_up_steps: Sequence[int]
    budget: Budget | None  # None if the traces have no step markers
    marked_steps: MarkedSteps | None  # None if the traces have no step markers
    pipeline: PipelineSummary | None
    summaries: list[RankSummary]
    arrivals: list[Arrivals]


def analyze_traces(paths: Iterable[str | Path], fail_on: Sequence[str] = ()) -> TraceResult:
    """Read the traces at `paths` and judge the job. `fail_on` holds the causes of --fail-on."""
    job = load_job(paths)
    run, marked = as_run(job), job.ranks[0].has_steps
    if loop := captured.loop_of(job.ranks[0]):
        run = replace(run, starts=[msgspec.structs.replace(s, loop=loop) for s in run.starts])
        for summary in job.summaries:
            captured.reword_known_sites(summary, loop)
    calls, compiles = CallSiteCauses(run, job.ranks), TracedCompiles(run, job.ranks)
    diagnosis = diagnose(run, [*compiles.candidates, *calls.candidates])
    findings = diagnosis.findings
    if not marked:
        findings = [replace(finding, ms_per_step=None) for finding in findings]
    doubts = [*compiles.warnings, *calls.warnings, *diagnosis.warnings]
    idle_share = _gpu_idle_share(job)
    return TraceResult(
        verdict="findings" if findings else _verdict(job, run, bool(doubts), idle_share),
        findings=findings,
        warnings=[*job.warnings, *doubts, *_unchecked_causes(fail_on, job, run)],
        patches=sorted({each.patch for each in calls.candidates if each.patch}),
        gpu_idle_share=idle_share,
        warm_up_steps=run.warm_up,
        budget=diagnosis.budget if marked else None,
        marked_steps=_marked_steps(job) if marked else None,
        pipeline=diagnosis.pipeline,
        summaries=job.summaries,
        arrivals=job.arrivals,
    )


def _gpu_idle_share(job: TracedJob) -> float | None:
    devices = [summary.device for summary in job.summaries if summary.device]
    shares = [device.idle_us / device.span_us for device in devices if device.span_us]
    return fmean(shares) if shares else None


def _verdict(job: TracedJob, run: Run, has_doubts: bool, idle_share: float | None) -> TraceVerdict:
    """Return the verdict on traces that have no finding."""
    if any(summary.lost_kernels or summary.cut for summary in job.summaries):
        return "incomplete"
    if run.starts[0].world_size > 1 and not (run.on_device or run.coupled):
        return "waits_unseen"
    if has_doubts:
        return "warnings"
    if idle_share is None or idle_share < MOSTLY_IDLE:
        return "healthy"
    gaps = [gap for summary in job.summaries for gap in summary.gaps]
    if 2 * sum(gap.starved_us for gap in gaps) < sum(gap.duration_us for gap in gaps):
        return "gpu_shared"
    return "gpu_starved"


def _unchecked_causes(causes: Sequence[str], job: TracedJob, run: Run) -> list[str]:
    """Return a warning for each cause of --fail-on that these traces could never show."""
    summaries, steps = job.ranks, len(run.steps)
    stacks = any(summary.has_stacks for summary in summaries)
    peers = run.coupled and len(run.ranks) > 1
    visible = {
        "file_io": any(summary.shows_files for summary in summaries),
        "checkpoint": stacks or any(summary.has_labels for summary in summaries),
        **dict.fromkeys(("host_sync", "exposed_comm", "allocator"), run.on_device),
        "launch_bound": run.on_device and steps + 1 >= MIN_RECURRENCES,
        "straggler": peers,
        "uneven_work": peers and steps > 1,
        "stage_imbalance": len({start.stage for start in run.starts}) > 1,
        "pipeline_bubble": run.starts[0].stages > 1,
        "gc": stacks or any(summary.gc.count for summary in summaries),
        "data_wait": any(summary.loader.count for summary in summaries),
        **dict.fromkeys(("periodic_stall", "slowdown"), steps >= MIN_STEPS_FOR_A_TREND),
        "recompile": steps > 1 and any(summary.has_operators for summary in summaries),
        "unexplained": True,
    }
    return [
        f"--fail-on {cause} checks nothing: these traces cannot show it"
        for cause in causes
        if not visible.get(cause)
    ]


def _marked_steps(job: TracedJob) -> MarkedSteps:
    run = host_run(job)
    by_step = {phase: np.nanmean(grid, axis=0) for phase, grid in run.phase_ms.items()}
    # By step time alone, the ranks that wait would look as slow as the late rank, or slower.
    own_ms = None
    if in_comm := {(r.rank, s.step): s.in_comm_us / 1e3 for r in job.arrivals for s in r.steps}:
        waits = [[in_comm.get((rank, step), np.nan) for step in run.steps] for rank in run.ranks]
        own_ms = (np.nanmax(run.total_ms, axis=0) - np.array(waits)).clip(0)
    return MarkedSteps(run.ranks, run.steps, by_step, run.total_ms, own_ms)
