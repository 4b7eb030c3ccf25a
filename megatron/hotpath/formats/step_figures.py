"""Averages a record's steps one at a time, in constant memory, for dashboards.

The figures are defined as in `hotpath report`, which computes them from whole runs with numpy.
"""

import operator
from dataclasses import dataclass

from megatron.hotpath.base.gpu_peaks import dense_peak
from megatron.hotpath.formats.phases import OCCASIONAL, WARM_UP_STEPS
from megatron.hotpath.formats.record import Start, Step

_RATES = ("tokens", "mega_operations")


@dataclass(frozen=True)
class StepFigures:
    """The means of some steps, on the GPU's clock if there is one. None is unknown."""

    last_step: int
    last_time: float
    step_seconds: float  # without checkpoints and evaluation
    phase_seconds: dict[str, float]
    wait_seconds: dict[str, float]  # the part of each phase spent waiting for other ranks
    tokens_per_second: float | None
    tflops_per_gpu: float | None
    mfu: float | None
    skipped_share: float | None  # of the updates
    memory_bytes: dict[str, int]  # in the last step; a kind that is unknown is absent


def count(start: Start, step: Step, name: str) -> int:
    """Return one of a step's counts, or 0 if the record lacks it."""
    return step.counts[start.counts.index(name)] if name in start.counts else 0


def ordinary_us(start: Start, step: Step) -> int:
    """Return a step's time without checkpoints and evaluation."""
    spent = zip(start.phases, step.device_us or step.host_us, strict=True)
    return sum([us for phase, us in spent if phase not in OCCASIONAL])


def is_warming_up(start: Start, step: Step) -> bool:
    return step.step < start.first_step + WARM_UP_STEPS


class _Sums:
    def __init__(self, start: Start) -> None:
        self.steps = self.ordinary_us = 0
        self.us = self.wait_us = [0] * len(start.phases)
        # Each count of `_RATES`, and the time of the steps that have it.
        self.amounts, self.amounts_us = dict.fromkeys(_RATES, 0), dict.fromkeys(_RATES, 0)

    def add(self, start: Start, step: Step) -> None:
        self.steps += 1
        self.ordinary_us += (us := ordinary_us(start, step))
        self.us = list(map(operator.add, self.us, step.device_us or step.host_us))
        waits = step.device_wait_us or step.host_wait_us
        self.wait_us = list(map(operator.add, self.wait_us, waits))
        for name in _RATES:
            if amount := count(start, step, name):
                self.amounts[name] += amount
                self.amounts_us[name] += us

    def per_second(self, name: str) -> float | None:
        return 1e6 * self.amounts[name] / us if (us := self.amounts_us[name]) else None


class Averager:
    """Averages one rank's steps.

    It leaves out warm-up steps, and steps that an audit or a profiler slowed, if it has any others.
    """

    def __init__(self, start: Start) -> None:
        self._start = start
        self._usual, self._unusual = _Sums(start), _Sums(start)
        self._skipped = 0
        self.last: Step | None = None

    def add(self, step: Step) -> None:
        # A monitor writes its output in the step after the last that it watched.
        watched = step.watched or (self.last and self.last.watched)
        unusual = watched or is_warming_up(self._start, step)
        (self._unusual if unusual else self._usual).add(self._start, step)
        self._skipped += count(self._start, step, "skipped_updates")
        self.last = step

    def take(self) -> StepFigures | None:
        """Return the figures of the steps that were added since the last call, if there are any."""
        start, steps = self._start, self._usual.steps + self._unusual.steps
        if not (steps and self.last):
            return None
        sums, skipped = self._usual if self._usual.steps else self._unusual, self._skipped
        self._usual, self._unusual, self._skipped = _Sums(start), _Sums(start), 0

        def mean_seconds(totals: list[int]) -> dict[str, float]:
            return {p: us / sums.steps / 1e6 for p, us in zip(start.phases, totals, strict=True)}

        tflops = (mega := sums.per_second("mega_operations")) and mega / 1e6 / start.world_size
        peak = dense_peak(start.gpu)
        return StepFigures(
            last_step=self.last.step,
            last_time=self.last.time,
            step_seconds=sums.ordinary_us / sums.steps / 1e6,
            phase_seconds=mean_seconds(sums.us),
            wait_seconds=mean_seconds(sums.wait_us),
            tokens_per_second=sums.per_second("tokens"),
            tflops_per_gpu=tflops,
            mfu=tflops / peak if tflops and peak else None,
            skipped_share=skipped / steps if "skipped_updates" in start.counts else None,
            memory_bytes=_memory(start, self.last),
        )


def _memory(start: Start, step: Step) -> dict[str, int]:
    found = {
        "gpu_peak_allocated": count(start, step, "allocated_bytes"),
        "gpu_peak_reserved": count(start, step, "reserved_bytes"),
        "gpu_held": count(start, step, "held_bytes"),
        "host": count(start, step, "host_bytes") + count(start, step, "workers_bytes"),
    }
    return {kind: size for kind, size in found.items() if size}
