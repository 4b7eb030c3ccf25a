"""Keeps this attempt's goodput so far, as `hotpath report --attempt` computes it afterwards."""

import statistics

from megatron.hotpath.formats.record import Start, Step
from megatron.hotpath.formats.step_figures import count, is_warming_up, ordinary_us

_USUAL_STEPS = 20  # the usual step is the median of this many after the warm-up


class RunningGoodput:
    def __init__(self, start: Start, not_before: float = 0.0) -> None:
        """`not_before` is when an earlier attempt in this process ended."""
        self._start = start
        self._launched = min(max(start.launched or start.time, not_before), start.time)
        self._last_time = start.time
        self._training_us = 0
        self._warm_up_us: list[int] = []
        self._usual_us: list[int] = []

    def add(self, step: Step) -> None:
        self._last_time = step.time
        us, warming_up = ordinary_us(self._start, step), is_warming_up(self._start, step)
        if not warming_up and len(self._usual_us) < _USUAL_STEPS:
            self._usual_us.append(us)
        if count(self._start, step, "skipped_updates"):
            return
        if warming_up:
            self._warm_up_us.append(us)
        else:
            self._training_us += us

    def share(self) -> float | None:
        """Return the share of the time since the launch that went to steps that were not skipped.

        What a warm-up step took beyond a usual step is start-up. So there is no share until a usual
        step has ended.
        """
        if not self._usual_us or (whole := self._last_time - self._launched) <= 0:
            return None
        usual_us = statistics.median(self._usual_us)
        training_us = self._training_us + sum(min(us, usual_us) for us in self._warm_up_us)
        return min(1.0, training_us / 1e6 / whole)
