"""A rank's own work in each step, which is its time less its waits for other ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from megatron.hotpath.analysis.grids import Grid, Mask, peer_baseline, quantile, rolling_quantile
from megatron.hotpath.analysis.model.layout import Layout
from megatron.hotpath.analysis.sources.run import Run

# The parts of a step in the model, and the record's phases that make up each.
PARTS = {
    "data": ("data",),
    "forward": ("forward",),
    "backward": ("backward",),
    "optimizer": ("optimizer",),
    "gc": ("gc",),
    "loop": ("other", "logging", "grad_sync", "gate", "pipeline"),
}
NOT_GC = {part: phases for part, phases in PARTS.items() if part != "gc"}
IN_PASSES = ("data", "forward", "backward")
_LEAST_SAMPLES = 3


@dataclass(frozen=True)
class Fix:
    """The change that removing one cause would make to the work."""

    # By part; negative where the fix moves work to a rank.
    saved_ms: Mapping[str, Grid] = field(default_factory=dict)
    # The ranks and steps whose microbatches it makes equally long.
    evens_microbatches: Mask | bool = False
    evens_chunks: bool = False  # whether it makes a stage's chunks equally long


@dataclass(frozen=True)
class Work:
    ms: Mapping[str, Grid]  # by part, with no NaN
    even_microbatches: Mask | bool = False
    even_chunks: bool = False

    def after(self, fix: Fix) -> "Work":
        changed = {part: (self.ms[part] - ms).clip(0) for part, ms in fix.saved_ms.items()}
        even_chunks = self.even_chunks or fix.evens_chunks
        even_microbatches = (
            True
            if True is self.even_microbatches or True is fix.evens_microbatches
            else self.even_microbatches | fix.evens_microbatches
        )
        return Work({**self.ms, **changed}, even_microbatches, even_chunks)


def split_among_parts(lost: Grid, wanted: Grid, room: Grid) -> dict[str, Grid]:
    """Take `lost` from the parts of NOT_GC as `wanted`, and what does not fit from the others.

    `wanted` and `room` are by part, rank and step.
    """
    saved = np.minimum(room, wanted)
    room = room - saved
    saved += room * ((lost - saved.sum(axis=0)) / np.fmax(room.sum(axis=0), 1e-6)).clip(0, 1)
    return dict(zip(NOT_GC, saved, strict=True))


def work_of(run: Run, layout: Layout) -> Work:
    ms = {part: run.own_ms(*phases).clip(0) for part, phases in PARTS.items()}
    if run.on_device and not run.traced and layout.group_size > 1:
        ms |= _subtract_waits(_untimed_waits(run, layout), ms["forward"], ms["backward"], layout)
    return Work({part: _fill_gaps(grid, layout) for part, grid in ms.items()})


def _subtract_waits(waits: Grid, forward: Grid, backward: Grid, layout: Layout) -> dict[str, Grid]:
    """Return forward and backward without the waits.

    A wait is taken first from the direction that is longer than on other ranks, and then from both.
    """
    both = np.stack([forward, backward])
    over = np.stack([ms - peer_baseline(ms, layout.stages) for ms in both]).clip(0)
    over *= np.minimum(1, waits / np.fmax(over.sum(axis=0), 1e-6))
    both -= over
    both *= 1 - ((waits - over.sum(axis=0)) / np.fmax(both.sum(axis=0), 1e-6)).clip(0, 0.95)
    return {"forward": both[0], "backward": both[1]}


def _fill_gaps(grid: Grid, layout: Layout) -> Grid:
    """Fill a rank's missing steps with its peers' median, or else with its own median."""
    if (gaps := np.isnan(grid)).any():
        grid = np.where(gaps, peer_baseline(grid, layout.stages, 0.5), grid)
        grid = np.where(np.isnan(grid), quantile(grid, 0.5, axis=1)[:, None], grid)
    return grid


def _untimed_waits(run: Run, layout: Layout) -> Grid:
    """Estimate each rank's waits for its group inside passes.

    On a GPU these waits look like work. The estimate is the largest that any of three signs gives.
    """
    computing = run.own_ms("forward", "backward")
    on_device, on_host = (
        np.asarray(sum(ms[name] for name in (*IN_PASSES, "gc")))
        for ms in (run.phase_ms, run.host_ms)
    )
    # Another member was collecting garbage or fetching data, while this rank seemed to compute.
    not_computing = on_device - computing
    longer = computing + layout.group_max(-computing)
    timed = np.minimum(layout.group_max(not_computing) - not_computing, longer)
    # Another member's host took as long as the GPU, while this rank's host took less.
    slowest_host = layout.group_max(on_host)
    queued = (on_device - slowest_host).clip(0)
    by_host = np.minimum(slowest_host, on_device) - on_host - queued
    # In the sampled passes, this rank waited longer than another member.
    sampled = _sampled_waits(run)
    sampled += layout.group_max(-sampled)
    return np.asarray(np.nan_to_num(np.fmax(np.fmax(timed, by_host), sampled)))


def _sampled_waits(run: Run) -> Grid:
    """Estimate each step's waits from the sampled passes that are nearest to that step."""
    waits = np.full_like(run.total_ms, np.nan)
    passes = 2 * run.counts["microbatches"] * run.starts[0].chunks
    for row, counts in enumerate(run.counts["sampled_passes"]):
        if len(at := np.flatnonzero(counts > 0)) >= _LEAST_SAMPLES:
            each = rolling_quantile(run.counts["sampled_wait_us"][row, at] / counts[at] / 1000, 7)
            waits[row] = np.interp(np.arange(len(counts)), at, each) * passes[row]
    return waits
