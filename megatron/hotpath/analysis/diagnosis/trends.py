"""Finds patterns in a series of step times: where it began to grow, and stalls with a period."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megatron.hotpath.analysis.diagnosis.thresholds import MIN_RECURRENCES, Thresholds
from megatron.hotpath.analysis.grids import Mask, Series, rolling_quantile

MIN_STEPS_FOR_A_TREND = 16
_BEFORE, _AFTER = 4, 8  # the steps needed before and after a change


class Growth(NamedTuple):
    column: int  # the first step that is slower
    before_ms: float
    now_ms: float
    gradual: bool


class Period(NamedTuple):
    every: int  # the number of steps from one stall to the next
    stalled: Mask


def growth(series: Series, thresholds: Thresholds) -> Growth | None:
    """Return where the series began to rise, or None if it does not clearly rise.

    It fits a jump and a ramp from every step, and takes the fit that explains most.
    """
    count = len(series)
    if count < MIN_STEPS_FOR_A_TREND:
        return None
    smooth = rolling_quantile(series.astype(np.float64), 5)
    centred = smooth - smooth.mean()
    # From each column on there are `n` steps. A jump adds 1 to each, and a ramp 1, 2, ... n.
    n = np.arange(count, 0, -1.0)
    tails = centred[::-1].cumsum()
    sums = np.array([n, n * (n + 1) / 2])
    squares = np.array([n, n * (n + 1) * (2 * n + 1) / 6])
    inside = slice(_BEFORE, count - _AFTER + 1)
    agreement = np.array([tails[::-1], tails.cumsum()[::-1]])[:, inside]
    fits = agreement / np.sqrt((squares - sums**2 / count)[:, inside])
    jump, ramp = (int(at) + _BEFORE for at in fits.argmax(axis=1))
    # A ramp may fit a jump that is followed by drift, so also test how sharp the rise is.
    sharp = np.median(series[jump : jump + _BEFORE]) - np.median(series[jump - _BEFORE : jump])
    whole = np.median(series[jump:]) - np.median(series[:jump])
    gradual = bool(fits[1].max() > fits[0].max() and sharp < 0.7 * whole)
    column = ramp if gradual else jump
    early = series[:column]
    late = series[-max(_BEFORE, (count - column) // 8) :] if gradual else series[column:]
    found = Growth(column, float(np.median(early)), float(np.median(late)), gradual)
    clear = min(np.quantile(late, 0.25), np.median(series[-_AFTER:])) > np.quantile(early, 0.75)
    return found if clear and found.now_ms - found.before_ms >= thresholds.burst else None


def spikes(series: Series, thresholds: Thresholds) -> Series:
    """Return how far each step stands above its neighbours, or 0 where that is within noise."""
    # Compare with less than the median, because every second step may stall.
    above = series - rolling_quantile(series, 9, 0.4)
    return np.where(above >= thresholds.burst, above, 0)


def period(stalls: Series, steps: Sequence[int]) -> Period | None:
    """Return the period of the longer stalls, or None if they are not regular."""
    if not stalls.any():
        return None
    longest = np.sort(stalls[stalls > 0])[-MIN_RECURRENCES:][0]
    chosen = stalls >= longest / 2
    gaps = np.diff(np.asarray(steps)[chosen])
    gaps = gaps[gaps > 1]  # one stall may spill into the next step
    if len(gaps) < MIN_RECURRENCES - 1:
        return None
    usual = int(np.sort(gaps)[(len(gaps) - 1) // 2])
    # A stall that a timer triggers varies by a step or so.
    regular = abs(gaps - usual) <= usual // 10
    # Two pairs of stalls that are far apart have regular gaps too, but miss most of their turns.
    keeps_time = regular.mean() > 0.6 and len(gaps) * usual >= gaps.sum() / 2
    return Period(usual, chosen) if keeps_time else None
