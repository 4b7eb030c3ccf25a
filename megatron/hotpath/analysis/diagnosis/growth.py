"""Finds steady growth in one rank's memory, and tells it from jumps, warm-up and noise.

The latest steps are cut into six parts, and memory must rise about as fast from each part to the
next. A few one-off jumps leave some parts level, and a warm-up flattens out.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megatron.hotpath.analysis.grids import Series
from megatron.hotpath.base.text import binary_size
from megatron.hotpath.formats import advice

type Steps = NDArray[np.int64]

FEWEST_STEPS = 10
_PARTS = 6
_LEAST_SLOPE, _LEAST_LAST_SLOPE = 0.25, 0.5  # from part to part, as shares of the mean slope
_LEAST_OF_EARLIER_SLOPE = 0.8
_LEAST_GPU_BYTES, _LEAST_HOST_BYTES = 64 << 20, 128 << 20
# A share of the GPU. An old record has only the peak so far, which also creeps up by chance.
_LEAST_IN_PEAKS = 0.03
_LARGE = 0.25  # a share of what there was before


@dataclass(frozen=True)
class Growth:
    first_step: int
    last_step: int
    first_bytes: float
    last_bytes: float
    bytes_per_step: float

    @property
    def grown_bytes(self) -> float:
        return self.last_bytes - self.first_bytes

    @property
    def is_large(self) -> bool:
        return self.grown_bytes >= _LARGE * self.first_bytes

    @property
    def words(self) -> str:
        """The words that follow `it grew`."""
        return (
            f"by {binary_size(self.bytes_per_step)} a step, from {binary_size(self.first_bytes)} "
            f"in step {self.first_step} to {binary_size(self.last_bytes)} in step {self.last_step}"
        )


@dataclass(frozen=True)
class HostGrowth(Growth):
    in_workers: bool  # most of it is in the rank's child processes

    @property
    def words(self) -> str:
        return super().words + (", mostly in its loader workers" if self.in_workers else "")

    @property
    def advice(self) -> str:
        return advice.FIND_WORKER_LEAK if self.in_workers else advice.FIND_HOST_LEAK


def on_gpu(
    steps: Steps, counts: Mapping[str, Series], total: int, fewest: int = FEWEST_STEPS
) -> Growth | None:
    """Return the growth of what a rank holds between steps, which no microbatch's shape changes."""
    if np.nansum(counts["held_bytes"]):
        return steady_growth(steps, counts["held_bytes"], _LEAST_GPU_BYTES, fewest)
    least = max(_LEAST_GPU_BYTES, _LEAST_IN_PEAKS * total)
    return steady_growth(steps, counts["allocated_bytes"], least, max(fewest, _PARTS))


def on_host(steps: Steps, counts: Mapping[str, Series]) -> HostGrowth | None:
    own, workers = counts["host_bytes"], counts["workers_bytes"]
    if (found := steady_growth(steps, own + workers, _LEAST_HOST_BYTES)) is None:
        return None
    # Compare halves, since the last sample may be from after a worker's death.
    during = (steps >= found.first_step) & (own > 0)
    early, late = np.array_split(np.stack([own, workers])[:, during], 2, axis=1)
    in_rank, in_workers = np.median(late, axis=1) - np.median(early, axis=1)
    return HostGrowth(**vars(found), in_workers=bool(in_workers > in_rank))


def steady_growth(
    steps: Steps, sizes: Series, least_bytes: float, fewest: int = FEWEST_STEPS
) -> Growth | None:
    """Return growth that lasts until the last step, over the longest run of steps that shows it."""
    known = sizes > 0  # NaN is a step that the rank lacks, and 0 one with no sample yet
    steps, sizes = steps[known], sizes[known].astype(np.float64)
    if len(sizes) < fewest or np.ptp(sizes) < least_bytes:
        return None
    count, longest = len(sizes), None
    # Growth that began late needs more steps, since many short runs get their chance to rise.
    while count == len(sizes) or count >= max(fewest, _PARTS):
        found = _growth_throughout(steps[-count:], sizes[-count:], max(fewest, count // 2))
        # It must also pass all that came before, or it may be one tooth of a saw.
        before = sizes[:-count].max(initial=0)
        if found and least_bytes <= found.grown_bytes <= 2 * (found.last_bytes - before):
            longest = longest or found
            if found.bytes_per_step >= _LEAST_OF_EARLIER_SLOPE * _slope_before(steps, sizes, count):
                return longest
        count = count * 3 // 4
    return None


def _slope_before(steps: Steps, sizes: Series, count: int) -> float:
    """Return the slope in the `count` steps before the last `count`, or 0 if there are too few.

    A short piece of a curve that flattens out looks straight, but the piece before it is steeper.
    """
    steps, sizes = steps[-2 * count : -count], sizes[-2 * count : -count]
    if (half := len(sizes) // 2) == 0:
        return 0.0
    rise, run = (np.median(each[half:]) - np.median(each[:half]) for each in (sizes, steps))
    return float(rise / max(run, 1))


def _growth_throughout(steps: Steps, sizes: Series, most_parts: int) -> Growth | None:
    parts = np.array_split(np.arange(len(sizes)), min(_PARTS, most_parts))
    # Take a low figure of each part, since a sample may catch what a step or a save holds briefly.
    levels = np.array([np.sort(sizes[part])[len(part) // 4] for part in parts])
    at = np.array([steps[p[sizes[p] == low][-1]] for p, low in zip(parts, levels, strict=True)])
    if (np.diff(at) <= 0).any() or (np.diff(levels) <= 0).any():
        return None
    slopes, mean = np.diff(levels) / np.diff(at), (levels[-1] - levels[0]) / (at[-1] - at[0])
    if slopes.min() < _LEAST_SLOPE * mean or slopes[-1] < _LEAST_LAST_SLOPE * mean:
        return None
    # The median slope between all pairs of parts is not swayed by a jump among the growth.
    early, late = np.triu_indices(len(parts), 1)
    rate = float(np.median((levels[late] - levels[early]) / (at[late] - at[early])))
    # The first and the last sample count only as far as the trend bears them out.
    first = np.clip(sizes[0], levels[0] - 2 * rate * (at[0] - steps[0]), levels[0])
    last = np.clip(sizes[-1], levels[-1], levels[-1] + 2 * rate * (steps[-1] - at[-1]))
    return Growth(int(steps[0]), int(steps[-1]), float(first), float(last), rate)
