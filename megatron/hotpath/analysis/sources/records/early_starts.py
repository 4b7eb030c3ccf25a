"""Takes the waits for a rank that began its step late out of the step.

In a loop on Core, ranks leave a rollout or a save at different times. If no barrier follows, the
early ones wait in the step's first collective, and the step would look slow with no cause.
"""

from collections.abc import Mapping

import numpy as np

from megatron.hotpath.analysis.grids import Grid, max_over_ranks, quantile
from megatron.hotpath.formats.phases import OCCASIONAL, PHASES

type ByPhase = Mapping[str, Grid]


def move_waits(phase_ms: ByPhase, wait_ms: ByPhase, host_ms: ByPhase, on_device: bool) -> ByPhase:
    """Move those waits, in place, to the phases that held the last rank. Return what each got."""

    def behind_the_last(ms: Grid) -> Grid:
        return np.nan_to_num(max_over_ranks(ms) - ms)

    whole = np.asarray(sum(phase_ms[phase] for phase in OCCASIONAL))
    own = whole - sum(wait_ms[phase] for phase in OCCASIONAL)
    early = np.minimum(behind_the_last(whole), behind_the_last(own))
    left = early.copy()

    def take(phase: str, most: Grid) -> Grid:
        taken = np.nan_to_num(np.minimum(left, most)).clip(0)
        left[:] -= taken
        phase_ms[phase][:] -= taken
        host_ms[phase][:] = (host_ms[phase] - taken).clip(0)
        return taken

    for phase in PHASES:
        if phase not in OCCASIONAL:
            wait_ms[phase][:] -= take(phase, wait_ms[phase])
    if on_device:  # there, a wait for the tensor group looks like work
        computing = phase_ms["forward"] - wait_ms["forward"]
        take("forward", computing - quantile(computing, 0.5, axis=1)[:, None])

    longer = {phase: behind_the_last(phase_ms[phase]) for phase in OCCASIONAL}
    share = (early - left) / np.fmax(sum(longer.values()), 1e-6)
    moved = {phase: share * ms for phase, ms in longer.items()}
    for phase, ms in moved.items():
        for grids in (phase_ms, wait_ms, host_ms):
            grids[phase][:] += ms
    return moved
