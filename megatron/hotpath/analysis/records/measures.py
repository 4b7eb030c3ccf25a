"""What the detectors share: how much time counts as lost, and statistics of a grid with gaps."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megatron.hotpath.analysis.findings import Cause, Finding
from megatron.hotpath.analysis.sources.records.run import Run
from megatron.hotpath.analysis.steps import Grid
from megatron.hotpath.base.text import name_numbers

Mask = NDArray[np.bool_]
Series = NDArray[np.floating]  # one figure per step, or per rank

RECURRING = 3  # steps on which a delay must show before a rank is blamed for it


@dataclass(frozen=True)
class Floors:
    """The least that is worth a finding, in milliseconds."""

    cost: float  # averaged over all steps
    steady: float  # a delay in nearly every step
    burst: float  # a delay in some steps only

    @classmethod
    def of(cls, run: Run) -> "Floors":
        # GPUs repeat a step to within a percent. CPU cores share caches, clocks and neighbours.
        cost, steady, burst = (0.01, 0.02, 0.05) if run.on_device else (0.05, 0.1, 0.5)
        steady *= 1 + 4 / len(run.steps) ** 0.5  # a few steps can all be slow by chance
        good_step_ms = float(np.nanquantile(run.ordinary_ms, 0.25))
        least_ms = 1.0 if run.on_device else 2.0
        return cls(*(max(least_ms, share * good_step_ms) for share in (cost, steady, burst)))


@dataclass(frozen=True)
class LostTime:
    """A finding, and what it cost in each step."""

    finding: Finding
    by_step: Series


def lost_time(
    run: Run, cause: Cause, rows: Mask, lost_ms: Grid, evidence: str, advice: str
) -> LostTime:
    """Ranks move in lockstep, so each step loses what the worst of them lost."""
    by_step = worst(lost_ms[rows])
    finding = Finding(cause, ranks_of(run, rows), float(by_step.mean()), evidence, advice)
    return LostTime(finding, by_step)


def ranks_of(run: Run, rows: Mask) -> list[int]:
    return [run.ranks[row] for row in np.flatnonzero(rows)]


def who(run: Run, row: int) -> str:
    start = run.starts[row]
    return f"Rank {start.rank}" + (f" ({start.hostname})" if start.hostname else "")


def when(run: Run, columns: Mask) -> str:
    """`in every step`, or `in 3 of 40 steps (steps 10, 20, 30)`."""
    if columns.all():
        return "in every step"
    steps = name_numbers("step", np.asarray(run.steps)[columns], limit=4)
    return f"in {columns.sum()} of {len(columns)} steps ({steps})"


def worst(grid: Grid) -> Series:
    return np.fmax.reduce(grid, axis=0, initial=0.0)


def mean(grid: Grid, axis: int) -> Series:
    """The mean of the known figures; 0 where there are none."""
    known = np.maximum((~np.isnan(grid)).sum(axis=axis), 1)
    return np.nansum(grid, axis=axis, dtype=np.float64) / known


def quantile(grid: Grid, share: float, axis: int) -> Series:
    """Of the known figures, the one at or below that share; NaN where there are none."""
    ordered = np.sort(grid, axis=axis)  # NaN sorts last; np.nanquantile loops in Python
    known = (~np.isnan(grid)).sum(axis=axis, keepdims=True)
    index = (np.maximum(known - 1, 0) * share).astype(np.intp)
    return np.take_along_axis(ordered, index, axis).squeeze(axis)


def peer_baseline(grid: Grid, groups: Sequence[Hashable], share: float = 0.25) -> Grid:
    """For each cell, what a healthy rank of its group had in that step.

    That is the lower quartile, which holds until three ranks in four are slow.
    """
    members: dict[Hashable, list[int]] = {}
    for row, group in enumerate(groups):
        members.setdefault(group, []).append(row)
    baseline = np.empty_like(grid)
    for rows in members.values():
        baseline[rows] = quantile(grid[rows], share, axis=0)
    return baseline


def beyond_noise(excess: Grid, excuse: Grid | float, floors: Floors) -> Grid:
    """Keep the excess of rows that have it steadily or in recurring bursts, and zero the rest.

    Time covered by `excuse` does not count as proof, though it is part of the cost.
    """
    proof = excess - excuse
    steady = (
        ((~np.isnan(excess)).sum(axis=1) >= RECURRING)
        & (quantile(proof, 0.5, axis=1) >= floors.steady)
        & (quantile(excess, 0.25, axis=1) > 0)
    )
    bursts = proof >= floors.burst
    bursts &= (bursts.sum(axis=1) >= RECURRING)[:, None]
    kept = np.where(steady[:, None] | bursts | np.isnan(excess), excess, 0)
    return np.where((mean(kept, axis=1) >= floors.cost)[:, None], np.nan_to_num(kept), 0)
