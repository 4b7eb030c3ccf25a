"""Arrays of ranks by steps, and statistics that skip their missing values."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

# A grid has a row for each rank and a column for each step. NaN means that the rank has no figure
# for that step.
Grid = NDArray[np.floating]
Series = NDArray[np.floating]  # one figure per step, or per rank
Mask = NDArray[np.bool_]
Numbers = NDArray[np.int64]


def max_over_ranks(grid: Grid) -> Series:
    """Return each step's greatest figure, or 0 if no rank has a positive one."""
    return np.fmax.reduce(grid, axis=0, initial=0.0)


def mean(grid: Grid, axis: int) -> Series:
    """Return the mean of the known figures along `axis`, or 0 where none is known."""
    known = np.maximum((~np.isnan(grid)).sum(axis=axis), 1)
    return np.nansum(grid, axis=axis, dtype=np.float64) / known


def quantile(grid: Grid, share: float, axis: int) -> Series:
    """Return the known figure at or just below the quantile `share`, or NaN if none is known."""
    ordered = np.sort(grid, axis=axis)  # NaN sorts last; np.nanquantile loops in Python
    known = (~np.isnan(grid)).sum(axis=axis, keepdims=True)
    index = (np.maximum(known - 1, 0) * share).astype(np.intp)
    return np.take_along_axis(ordered, index, axis).squeeze(axis)


def peer_baseline(grid: Grid, groups: Sequence[Hashable], share: float = 0.25) -> Grid:
    """Return, for each rank and step, what a healthy rank of the same group had in that step.

    The default is the group's lower quartile, which stays healthy until three ranks in four are
    slow.
    """
    baseline = np.empty_like(grid)
    for rows in rows_by_group(groups):
        baseline[rows] = quantile(grid[rows], share, axis=0)
    return baseline


def peer_mean(grid: Grid, groups: Sequence[Hashable]) -> Grid:
    """Return, for each rank and step, the mean of the rank's group in that step."""
    means = np.empty_like(grid)
    for rows in rows_by_group(groups):
        means[rows] = mean(grid[rows], axis=0)
    return means


def rows_by_group(groups: Sequence[Hashable]) -> list[list[int]]:
    """Return the rows of each group, given the group of each row."""
    members: dict[Hashable, list[int]] = {}
    for row, group in enumerate(groups):
        members.setdefault(group, []).append(row)
    return list(members.values())


def rolling_quantile(series: Series, width: int, share: float = 0.5) -> Series:
    """Return the quantile of the `width` steps centred on each step."""
    padded = np.pad(series, width // 2, constant_values=np.nan)
    return quantile(np.lib.stride_tricks.sliding_window_view(padded, width), share, axis=1)


def rolling_sum(grid: Grid, width: int) -> Grid:
    """Return the sum of the `width` steps centred on each step. NaN counts as 0."""
    padded = np.pad(np.nan_to_num(grid), [(0, 0)] * (grid.ndim - 1) + [(width // 2, width // 2)])
    return np.asarray(sum(padded[..., at : at + grid.shape[-1]] for at in range(width)))
