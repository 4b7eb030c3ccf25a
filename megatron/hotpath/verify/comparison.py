"""Compares two launches: their numbers, bit for bit, and their speed."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from megatron.hotpath.base.errors import HotpathError
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats.verification import Report

_LEAST_STEPS_FOR_A_RANGE = 4


@dataclass(frozen=True)
class Difference:
    step: int | None  # None if every step agrees, and only a final digest differs
    name: str  # such as "lm loss" or "weights"
    ranks: list[int]
    expected: str | None  # on the first of those ranks
    found: str | None


@dataclass(frozen=True)
class Speed:
    stock_ms: float  # the median of the timed steps
    patched_ms: float
    timed_steps: int
    speedup: float
    # From each run's quartiles: stock's quick steps against our slow ones, and the reverse.
    low: float | None
    high: float | None
    within_noise: bool | None


def _steps(report: Report) -> list[int]:
    return [step.number for step in report.steps]


def _first_unequal(
    step: int | None, pairs: Sequence[tuple[dict[str, str], dict[str, str]]], first: Sequence[str]
) -> Difference | None:
    """Compare one dictionary on each rank. The names in `first` are looked at before the rest."""
    for name in dict.fromkeys([*first, *(name for a, b in pairs for name in a | b)]):
        if ranks := [rank for rank, (a, b) in enumerate(pairs) if a.get(name) != b.get(name)]:
            a, b = pairs[ranks[0]]
            return Difference(step, name, ranks, a.get(name), b.get(name))
    return None


def first_difference(expected: Sequence[Report], found: Sequence[Report]) -> Difference | None:
    """Return where two launches first differ. Raise if they were not launches of the same job."""
    if len(expected) != len(found):
        raise HotpathError(f"one run had {len(expected)} ranks, and another {len(found)}")
    pairs = list(zip(expected, found, strict=True))
    losses = [name for report in expected for name in report.losses]
    for index in range(min(len(report.steps) for report in (*expected, *found))):
        steps = [(a.steps[index], b.steps[index]) for a, b in pairs]
        if any(a.number != b.number for a, b in steps):
            break
        values = [(a.values, b.values) for a, b in steps]
        if difference := _first_unequal(steps[0][0].number, values, losses):
            return difference
    for a, b in pairs:
        if _steps(a) != _steps(b):
            raise HotpathError(
                f"one run did {name_numbers('step', _steps(a))}, and another "
                f"{name_numbers('step', _steps(b))}. A signal may have ended one, or a live job "
                "may have saved a newer checkpoint in --load: pin one with --ckpt-step"
            )
    return _first_unequal(None, [(a.digests, b.digests) for a, b in pairs], ())


def _step_ms(reports: Sequence[Report]) -> list[float]:
    """Return each timed step's mean over the ranks, whose steps end at different moments."""
    steps = zip(*(report.steps for report in reports), strict=False)
    timed = ([step.seconds for step in ranks if step.seconds is not None] for ranks in steps)
    return [1000 * statistics.fmean(seconds) for seconds in timed if seconds]


def speed(stock: Sequence[Report], patched: Sequence[Report]) -> Speed | None:
    """Return the speed-up of the steady steps, or None if the runs were too short to have any."""
    before, after = _step_ms(stock), _step_ms(patched)
    if not (count := min(len(before), len(after))):
        return None
    low = high = within_noise = None
    if count >= _LEAST_STEPS_FOR_A_RANGE:
        stocks, ours = statistics.quantiles(before), statistics.quantiles(after)
        low, high = stocks[0] / ours[-1], stocks[-1] / ours[0]
        within_noise = low <= 1 <= high
    stock_ms, patched_ms = statistics.median(before), statistics.median(after)
    return Speed(stock_ms, patched_ms, count, stock_ms / patched_ms, low, high, within_noise)
