"""What each rank did by itself in each step: its time, less its waits for other ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from megatron.hotpath.analysis.model.layout import Layout
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.analysis.steps import Grid, Mask, peer_baseline, quantile, rolling_quantile

# The parts of the model, and the record's phases in each.
PARTS = {
    "data": ("data",),
    "forward": ("forward",),
    "backward": ("backward",),
    "optimizer": ("optimizer",),
    "gc": ("gc",),
    "loop": ("other", "logging", "grad_sync", "gate", "pipeline"),
}
IN_PASSES = ("data", "forward", "backward")
_LEAST_SAMPLES = 3


@dataclass(frozen=True)
class Cure:
    """The change that removing one cause would make."""

    saved_ms: Mapping[str, Grid] = field(default_factory=dict)  # by part; below 0 if work moves
    evens: Mask | bool = False  # where it leaves all microbatches equally long
    evens_chunks: bool = False


@dataclass(frozen=True)
class Work:
    ms: Mapping[str, Grid]  # by part, with no gaps
    even: Mask | bool = False
    even_chunks: bool = False

    def after(self, cure: Cure) -> "Work":
        changed = {part: (self.ms[part] - ms).clip(0) for part, ms in cure.saved_ms.items()}
        even_chunks = self.even_chunks or cure.evens_chunks
        even = True if True is self.even or True is cure.evens else self.even | cure.evens
        return Work({**self.ms, **changed}, even, even_chunks)


def work_of(run: Run, layout: Layout) -> Work:
    ms = {part: run.own_ms(*phases).clip(0) for part, phases in PARTS.items()}
    if run.on_device and not run.traced and layout.group_size > 1:
        ms |= _less(_untimed_waits(run, layout), ms["forward"], ms["backward"], layout)
    return Work({part: _filled(grid, layout) for part, grid in ms.items()})


def _less(waits: Grid, forward: Grid, backward: Grid, layout: Layout) -> dict[str, Grid]:
    """A wait comes first off the direction that is longer than on other ranks, then off both."""
    both = np.stack([forward, backward])
    over = np.stack([ms - peer_baseline(ms, layout.stages) for ms in both]).clip(0)
    over *= np.minimum(1, waits / np.fmax(over.sum(axis=0), 1e-6))
    both -= over
    both *= 1 - ((waits - over.sum(axis=0)) / np.fmax(both.sum(axis=0), 1e-6)).clip(0, 0.95)
    return {"forward": both[0], "backward": both[1]}


def _filled(grid: Grid, layout: Layout) -> Grid:
    """A rank with no line for a step is taken to be like its peers, or else like itself."""
    if (gaps := np.isnan(grid)).any():
        grid = np.where(gaps, peer_baseline(grid, layout.stages, 0.5), grid)
        grid = np.where(np.isnan(grid), quantile(grid, 0.5, axis=1)[:, None], grid)
    return grid


def _untimed_waits(run: Run, layout: Layout) -> Grid:
    """On a GPU, a group's waits inside a pass look like work. Three things give them away."""
    computing = run.own_ms("forward", "backward")
    on_device, on_host = (
        np.asarray(sum(ms[name] for name in (*IN_PASSES, "gc")))
        for ms in (run.phase_ms, run.host_ms)
    )
    # Another member was collecting garbage or fetching, while this one seems to have computed.
    otherwise = on_device - computing
    longer = computing + layout.group_max(-computing)
    timed = np.minimum(layout.group_max(otherwise) - otherwise, longer)
    # Another member's host took as long as the GPU, and this one's less.
    slowest_host = layout.group_max(on_host)
    queued = (on_device - slowest_host).clip(0)
    by_host = np.minimum(slowest_host, on_device) - on_host - queued
    # In the passes that were sampled, this one waited longer than another.
    sampled = _sampled_waits(run)
    sampled += layout.group_max(-sampled)
    return np.asarray(np.nan_to_num(np.fmax(np.fmax(timed, by_host), sampled)))


def _sampled_waits(run: Run) -> Grid:
    """For each step, from the samples nearest to it."""
    waits = np.full_like(run.total_ms, np.nan)
    passes = 2 * run.counts["microbatches"] * run.starts[0].chunks
    for row, counts in enumerate(run.counts["sampled_passes"]):
        if len(at := np.flatnonzero(counts > 0)) >= _LEAST_SAMPLES:
            each = rolling_quantile(run.counts["sampled_wait_us"][row, at] / counts[at] / 1000, 7)
            waits[row] = np.interp(np.arange(len(counts)), at, each) * passes[row]
    return waits
