"""Traces as `hotpath compare` takes them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from megatron.hotpath.analysis.sources.traces.as_run import after_warm_up
from megatron.hotpath.analysis.sources.traces.job import NO_FILE_CALLS, load_job
from megatron.hotpath.analysis.sources.traces.model import COUNT, CallSite, RankSummary
from megatron.hotpath.analysis.step_times import StepTimes
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.text import name_numbers

_BEHIND = 1.1


def load_steps(paths: Iterable[str | Path]) -> StepTimes:
    job = load_job(paths)
    summaries, steps = job.summaries, {}
    for summary in summaries:
        if not summary.has_steps:
            raise UsageError(
                f"{summary.file} has no step markers, so its steps cannot be compared; "
                "record it with a profiler schedule and profiler.step(), or with --nvtx-ranges"
            )
        for step in summary.steps:
            if (summary.rank, step.number) in steps:
                raise UsageError(
                    f"{summary.file} repeats step {step.number} of rank {summary.rank}; "
                    "give the traces of one run on each side"
                )
            steps[summary.rank, step.number] = step
    kept = set(after_warm_up(summaries))
    warnings = [w for w in job.warnings if not w.endswith(NO_FILE_CALLS)]
    if early := {number for _, number in steps} - kept:
        warnings.append(f"left out as warm-up: {name_numbers('step', early)}")
    steps = {key: step for key, step in steps.items() if step.number in kept}
    if sum(s.elapsed_us for s in steps.values()) > _BEHIND * sum(
        s.total_us for s in steps.values()
    ):
        warnings.append(
            "the GPU runs behind the host, so the step is timed to its last kernel, and is longer "
            "than its phases, which are the host's"
        )
    full, plain = (
        StepTimes.from_rows({key: step.in_ms(plain=plain) for key, step in steps.items()}, warnings)
        for plain in (False, True)
    )
    bases = {
        "labels": all(s.has_labels for s in summaries),
        "stacks": all(s.has_stacks for s in summaries),
    }
    return replace(
        full,
        figures=_calls(summaries, kept),
        drawn_from={basis for basis, has in bases.items() if has},
        plain_phase_ms=plain.phase_ms,
    )


def _calls(summaries: Sequence[RankSummary], kept: set[int]) -> dict[str, float]:
    """In each rank's median step, since a first call may make thousands more."""

    def usual(summary: RankSummary, sites: list[CallSite]) -> list[float]:
        counts = [
            sum(site.by_step[step.number][COUNT] for site in sites if step.number in site.by_step)
            for step in summary.steps
            if step.number in kept
        ]
        return [float(np.quantile(counts, 0.5, method="lower"))] if counts else []

    found = {}
    if all(summary.shows_files for summary in summaries):
        found["file_calls"] = [n for s in summaries for n in usual(s, s.file_calls)]
    if all(summary.device for summary in summaries):
        found["host_waits"] = [n for s in summaries for n in usual(s, s.host_waits)]
    return {name: float(np.mean(counts)) for name, counts in found.items()}
