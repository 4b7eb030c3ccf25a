"""Grids of ranks by steps, and statistics that pass over their gaps."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

# One row per rank and one column per step. NaN: that rank has no figure for that step.
Grid = NDArray[np.floating]
Series = NDArray[np.floating]  # one figure per step, or per rank
Mask = NDArray[np.bool_]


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
    baseline = np.empty_like(grid)
    for rows in members_of(groups):
        baseline[rows] = quantile(grid[rows], share, axis=0)
    return baseline


def peer_mean(grid: Grid, groups: Sequence[Hashable]) -> Grid:
    means = np.empty_like(grid)
    for rows in members_of(groups):
        means[rows] = mean(grid[rows], axis=0)
    return means


def members_of(groups: Sequence[Hashable]) -> list[list[int]]:
    members: dict[Hashable, list[int]] = {}
    for row, group in enumerate(groups):
        members.setdefault(group, []).append(row)
    return list(members.values())


def rolling_quantile(series: Series, width: int, share: float = 0.5) -> Series:
    padded = np.pad(series, width // 2, constant_values=np.nan)
    return quantile(np.lib.stride_tricks.sliding_window_view(padded, width), share, axis=1)


def rolling_sum(grid: Grid, width: int) -> Grid:
    """Along the steps."""
    padded = np.pad(np.nan_to_num(grid), [(0, 0)] * (grid.ndim - 1) + [(width // 2, width // 2)])
    return np.asarray(sum(padded[..., at : at + grid.shape[-1]] for at in range(width)))
