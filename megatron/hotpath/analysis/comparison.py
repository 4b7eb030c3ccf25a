"""What changed between two sets of step times, and whether it is more than their noise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from megatron.hotpath.analysis.step_times import StepTimes
from megatron.hotpath.analysis.steps import Grid, Series, mean
from megatron.hotpath.formats.phases import OCCASIONAL
from megatron.hotpath.formats.record import Setting

Verdict = Literal["slower", "faster", "within noise", "noise unknown"]

# Student's t at 95%, two-sided, by degrees of freedom from 1.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)
_BATCHES = len(_T) + 1
_RESOLUTION_MS = 0.002  # the record keeps whole microseconds


@dataclass(frozen=True)
class Change:
    a_ms: float
    b_ms: float
    change_ms: float
    change_percent: float | None  # None where A spent nothing
    noise_ms: float | None  # half the 95% interval of the change
    verdict: Verdict
    rank: int | None  # the rank that changed most in that direction

    def is_over(self, percent: float | None) -> bool:
        return percent is not None and self.change_ms > self.a_ms * percent / 100

    def fails(self, percent: float | None) -> bool:
        return self.is_over(percent) and self.verdict != "within noise"


@dataclass(frozen=True)
class Difference:
    kind: str
    name: str
    a: Setting  # None if it is not set
    b: Setting


@dataclass(frozen=True)
class Comparison:
    step: Change  # without checkpoints and evaluation, whose share depends on a run's length
    phases: dict[str, Change]
    unseen: list[str]  # phases that only one side can show, and that count as `other`
    differences: list[Difference] | None  # None unless both sides tell how they were set up


def compare(a: StepTimes, b: StepTimes) -> Comparison:
    before, after = (t.total_ms - sum(_phase(t, name) for name in OCCASIONAL) for t in (a, b))
    step = _change(before, after, a, b, trim=True)
    every_phase = [*{**a.phase_ms, **b.phase_ms}]
    a, b = _drawn_alike(a, b)
    phases = {
        name: _change(_phase(a, name), _phase(b, name), a, b, trim=name not in OCCASIONAL)
        for name in {**a.phase_ms, **b.phase_ms}
    }
    unseen = [name for name in every_phase if name not in phases]
    # All ranks share the step's time.
    return Comparison(replace(step, rank=None), phases, unseen, _differences(a, b))


def _drawn_alike(a: StepTimes, b: StepTimes) -> tuple[StepTimes, StepTimes]:
    """A phase that one trace cannot show would seem to have come from nothing."""
    if a.plain_phase_ms is None and b.plain_phase_ms is None:
        return a, b
    first, second = a.phase_ms, b.phase_ms
    if a.plain_phase_ms and b.plain_phase_ms and not a.drawn_from & b.drawn_from:
        first, second = a.plain_phase_ms, b.plain_phase_ms
    both = first.keys() & second.keys()

    def folded(times: StepTimes, phases: Mapping[str, Grid]) -> StepTimes:
        kept = {name: ms for name, ms in phases.items() if name in both and name != "other"}
        rest = [ms for name, ms in phases.items() if name not in kept]
        return replace(times, phase_ms=kept | {"other": sum(rest, times.total_ms * 0)})

    return folded(a, first), folded(b, second)


def _differences(a: StepTimes, b: StepTimes) -> list[Difference] | None:
    if not (kinds := sorted(a.setup.keys() & b.setup.keys(), reverse=True)):
        return None
    pairs = (
        Difference(kind, name, a.setup[kind].get(name), b.setup[kind].get(name))
        for kind in kinds
        for name in sorted(a.setup[kind].keys() | b.setup[kind].keys())
    )
    # Another release has settings of its own by the dozen, which matter least.
    return sorted(
        (d for d in pairs if d.a != d.b), key=lambda d: d.kind == "setting" and None in (d.a, d.b)
    )


def _phase(times: StepTimes, name: str) -> Grid:
    return times.phase_ms[name] if name in times.phase_ms else times.total_ms * 0


def _change(before: Grid, after: Grid, a: StepTimes, b: StepTimes, *, trim: bool) -> Change:
    (a_ms, a_noise), (b_ms, b_noise) = (_estimate(grid, trim) for grid in (before, after))
    change = b_ms - a_ms
    noise = None if a_noise is None or b_noise is None else math.hypot(a_noise, b_noise)
    verdict: Verdict
    if noise is None:
        verdict = "noise unknown"
    elif abs(change) <= max(noise, _RESOLUTION_MS):
        verdict = "within noise"
    else:
        verdict = "slower" if change > 0 else "faster"
    rank = None
    if verdict in ("slower", "faster") and list(a.ranks) == list(b.ranks):
        by_rank = mean(after, axis=1) - mean(before, axis=1)
        rank = a.ranks[int((by_rank * change).argmax())]
    return Change(a_ms, b_ms, change, 100 * change / a_ms if a_ms else None, noise, verdict, rank)


def _estimate(grid: Grid, trim: bool) -> tuple[float, float | None]:
    """The mean step, and half its 95% interval.

    A mean, since a median misses a pause in every tenth step. The interval comes from the means
    of consecutive batches of steps, since neighbouring steps are not independent.
    """
    steps: Series = mean(grid, axis=0)[~np.isnan(grid).all(axis=0)]
    if len(steps) < 2:
        return float(steps.sum()), None
    if trim and len(steps) >= 5:
        # One hiccup must neither trip --fail-over nor widen the noise until it hides a real change.
        steps = np.minimum(steps, np.sort(steps)[-2])
    batches = [batch.mean() for batch in np.array_split(steps, min(len(steps), _BATCHES))]
    error = float(np.std(batches, ddof=1)) / math.sqrt(len(batches))
    return float(steps.mean()), _T[len(batches) - 2] * error
