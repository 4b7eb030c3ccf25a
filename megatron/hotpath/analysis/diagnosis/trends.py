"""Patterns in one figure from step to step: where it began to grow, and stalls with a period."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megatron.hotpath.analysis.diagnosis.floors import RECURRING, Floors
from megatron.hotpath.analysis.steps import Mask, Series, rolling_quantile

_LEAST_STEPS = 16
_BEFORE, _AFTER = 4, 8  # steps that a change needs


class Growth(NamedTuple):
    column: int  # the first that is slower
    before_ms: float
    now_ms: float
    gradual: bool


def growth(series: Series, floors: Floors) -> Growth | None:
    """Fits a jump and a ramp from each step, and takes the one that explains most."""
    count = len(series)
    if count < _LEAST_STEPS:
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
    # A jump with some drift after it fits a ramp better, but is sharp where it happens.
    sharp = np.median(series[jump : jump + _BEFORE]) - np.median(series[jump - _BEFORE : jump])
    whole = np.median(series[jump:]) - np.median(series[:jump])
    gradual = bool(fits[1].max() > fits[0].max() and sharp < 0.7 * whole)
    column = ramp if gradual else jump
    early = series[:column]
    late = series[-max(_BEFORE, (count - column) // 8) :] if gradual else series[column:]
    found = Growth(column, float(np.median(early)), float(np.median(late)), gradual)
    clear = min(np.quantile(late, 0.25), np.median(series[-_AFTER:])) > np.quantile(early, 0.75)
    return found if clear and found.now_ms - found.before_ms >= floors.burst else None


def spikes(series: Series, floors: Floors) -> Series:
    """How far each step stands above its neighbours, where that is more than noise."""
    above = series - rolling_quantile(series, 9, 0.4)  # not the median: every second one may stall
    return np.where(above >= floors.burst, above, 0)


def period(stalls: Series, steps: Sequence[int]) -> tuple[int, Mask] | None:
    """The steps between the longer stalls, if that is regular, and which those stalls are."""
    if not stalls.any():
        return None
    longest = np.sort(stalls[stalls > 0])[-RECURRING:][0]
    chosen = stalls >= longest / 2
    gaps = np.diff(np.asarray(steps)[chosen])
    gaps = gaps[gaps > 1]  # one stall may spill into the next step
    if len(gaps) < RECURRING - 1:
        return None
    usual = int(np.sort(gaps)[(len(gaps) - 1) // 2])
    # A stall that comes by the clock varies by a step or so.
    regular = abs(gaps - usual) <= usual // 10
    return (usual, chosen) if regular.mean() > 0.6 else None
