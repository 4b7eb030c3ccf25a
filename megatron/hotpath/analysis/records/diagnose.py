"""Run every detector over a run."""

import numpy as np

from megatron.hotpath.analysis.findings import Finding, costliest_first
from megatron.hotpath.analysis.records import stalls
from megatron.hotpath.analysis.records.lateness import Lateness
from megatron.hotpath.analysis.records.measures import RECURRING, Floors
from megatron.hotpath.analysis.records.slowdown import slowdown
from megatron.hotpath.analysis.sources.records.run import Run


def diagnose(run: Run) -> tuple[list[Finding], list[str]]:
    """The findings, costliest first, and all warnings."""
    floors = Floors.of(run)
    lateness = Lateness(run, floors)
    losses = [*stalls.gc_pauses(run, floors), *stalls.data_waits(run, floors), *lateness.losses()]
    losses += stalls.exposed_communication(run, floors)
    explained = sum((found.by_step for found in losses), np.zeros(len(run.steps)))
    losses += [*slowdown(run, floors, explained), *stalls.checkpoint_stalls(run, floors)]
    warnings = [*run.warnings, *lateness.starved_ranks()]
    if len(run.steps) < RECURRING:
        warnings.append(
            f"With fewer than {RECURRING} steps, a slow rank cannot be told from noise."
        )
    return costliest_first(found.finding for found in losses), warnings
