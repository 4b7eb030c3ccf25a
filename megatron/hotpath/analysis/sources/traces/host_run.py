"""Turns a job's traces into a `Run` with its phases on the host's clock, as they were recorded.

`hotpath compare` and the page's charts use this form. The diagnosis uses `as_run`, which moves the
phases to the GPU's clock, separates the waits, and fills in phases that the trace does not label.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path

import numpy as np

from megatron.hotpath.analysis.grids import Grid
from megatron.hotpath.analysis.sources.run import HostTrace, Run
from megatron.hotpath.analysis.sources.traces.as_run import steps_after_warm_up
from megatron.hotpath.analysis.sources.traces.job import TracedJob, load_job
from megatron.hotpath.analysis.sources.traces.summary import COUNT, CallSite, RankSummary
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.text import name_numbers

_GPU_BEHIND = 1.1  # warn when steps last this many times as long as their markers on the host


def load_host_run(paths: Iterable[str | Path]) -> Run:
    """Read the traces of one run, without its warm-up steps. Every trace needs step markers."""
    job = load_job(paths, warn_of_file_calls=False)
    _require_distinct_steps(job.summaries)
    kept = set(steps_after_warm_up(job.summaries))
    run, warnings = host_run(job, kept), list(job.warnings)
    if run.warm_up:
        warnings.append(f"left out as warm-up: {name_numbers('step', run.warm_up)}")
    steps = [step for summary in job.summaries for step in summary.steps if step.number in kept]
    if sum(step.elapsed_us for step in steps) > _GPU_BEHIND * sum(step.total_us for step in steps):
        warnings.append(
            "the GPU runs behind the host, so the step is timed to its last kernel, and is longer "
            "than its phases, which are timed on the host"
        )
    return replace(run, warnings=warnings)


def host_run(job: TracedJob, kept: Set[int] | None = None) -> Run:
    """Return the marked steps whose numbers are in `kept`, or all of them, as a run."""
    summaries = [summary for summary in job.summaries if summary.has_steps]
    numbers = {step.number for summary in summaries for step in summary.steps}
    kept = numbers if kept is None else kept
    steps = {(s.rank, t.number): t for s in summaries for t in s.steps if t.number in kept}
    rows = {rank: row for row, rank in enumerate(sorted({rank for rank, _ in steps}))}
    columns = {number: column for column, number in enumerate(sorted(kept))}
    cells = [rows[rank] for rank, _ in steps], [columns[number] for _, number in steps]

    def grid_ms(us: Sequence[float]) -> Grid:
        grid = np.full((len(rows), len(columns)), np.nan)
        grid[cells] = np.array(us) / 1e3
        return grid

    def grids_ms(phase_us: Sequence[Mapping[str, float]]) -> dict[str, Grid]:
        phases = dict.fromkeys(phase for us in phase_us for phase in us)
        return {phase: grid_ms([us.get(phase, 0.0) for us in phase_us]) for phase in phases}

    phase_ms = grids_ms([step.phase_us for step in steps.values()])
    return Run(
        directory=summaries[0].file.parent,
        starts=[start for start in job.starts if start.rank in rows],
        steps=list(columns),
        warm_up=sorted(numbers - kept),
        on_device=False,
        phase_ms=phase_ms,
        wait_ms={},
        host_ms=phase_ms,
        counts={},
        least_gap_ms=grid_ms([0.0] * len(steps)),
        host_trace=HostTrace(
            elapsed_ms=grid_ms([step.elapsed_us for step in steps.values()]),
            plain_phase_ms=grids_ms([step.plain_phase_us for step in steps.values()]),
            has_labels=all(summary.has_labels for summary in summaries),
            has_stacks=all(summary.has_stacks for summary in summaries),
            calls_per_step=_calls_per_step(summaries, kept),
        ),
    )


def _require_distinct_steps(summaries: Sequence[RankSummary]) -> None:
    seen = set()
    for summary in summaries:
        if not summary.has_steps:
            raise UsageError(
                f"{summary.file} has no step markers, so its steps cannot be compared; "
                "record it with a profiler schedule and profiler.step(), or with --nvtx-ranges"
            )
        for step in summary.steps:
            if (summary.rank, step.number) in seen:
                raise UsageError(
                    f"{summary.file} repeats step {step.number} of rank {summary.rank}; "
                    "give the traces of one run on each side"
                )
            seen.add((summary.rank, step.number))


def _calls_per_step(summaries: Sequence[RankSummary], kept: Set[int]) -> dict[str, float]:
    """Count the file calls and host waits in each rank's median step, and average over the ranks.

    The median is used because a step that calls something for the first time may make thousands
    more. A count is left out unless every trace can show it.
    """

    def median(summary: RankSummary, sites: list[CallSite]) -> list[float]:
        counts = [
            sum(site.by_step[step.number][COUNT] for site in sites if step.number in site.by_step)
            for step in summary.steps
            if step.number in kept
        ]
        return [float(np.quantile(counts, 0.5, method="lower"))] if counts else []

    found = {}
    if all(summary.shows_files for summary in summaries):
        found["file_calls"] = [n for s in summaries for n in median(s, s.file_calls)]
    if all(summary.device for summary in summaries):
        found["host_waits"] = [n for s in summaries for n in median(s, s.host_waits)]
    return {name: float(np.mean(counts)) for name, counts in found.items()}
