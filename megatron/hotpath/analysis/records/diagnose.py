"""Run every detector over a run."""

from collections.abc import Iterator

import numpy as np

from megatron.hotpath.analysis.findings import Finding, costliest_first
from megatron.hotpath.analysis.records import stalls
from megatron.hotpath.analysis.records.lateness import Lateness
from megatron.hotpath.analysis.records.measures import RECURRING, Floors
from megatron.hotpath.analysis.records.slowdown import slowdown
from megatron.hotpath.analysis.sources.records.run import Run
from megatron.hotpath.base import numa
from megatron.hotpath.base.text import name_numbers


def diagnose(run: Run) -> tuple[list[Finding], list[str]]:
    """The findings, costliest first, and all warnings."""
    floors = Floors.of(run)
    lateness = Lateness(run, floors)
    losses = [*stalls.gc_pauses(run, floors), *stalls.data_waits(run, floors), *lateness.losses()]
    losses += stalls.exposed_communication(run, floors)
    explained = sum((found.by_step for found in losses), np.zeros(len(run.steps)))
    losses += [*slowdown(run, floors, explained), *stalls.checkpoint_stalls(run, floors)]
    warnings = [*run.warnings, *lateness.starved_ranks(), *_placement(run), *_blind_spots(run)]
    if len(run.steps) < RECURRING:
        warnings.append(
            f"With fewer than {RECURRING} steps, a slow rank cannot be told from noise."
        )
    return costliest_first(found.finding for found in losses), warnings


def _placement(run: Run) -> Iterator[str]:
    if ranks := [s.rank for s in run.starts if numa.is_unbound(s.gpu_node, s.cpu_nodes)]:
        yield (
            f"Not bound to the GPU's NUMA node: {name_numbers('rank', ranks)}. Launches and copies "
            f"from another node are slower, and vary more. {numa.ADVICE}"
        )


def _blind_spots(run: Run) -> Iterator[str]:
    if np.nanmedian(run.host_ms["forward"]) and not np.nanmedian(run.host_ms["backward"]):
        yield (
            "Backward counts as forward here, as under a CUDA graph of the whole iteration. Waits "
            "for other ranks inside it are not seen, so a slow GPU can be missed: take a profile."
        )
