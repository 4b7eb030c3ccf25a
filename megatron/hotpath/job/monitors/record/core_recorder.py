"""Records a loop that is found from Core's calls, in which a step ends at its update.

A line also holds the time since the model's previous update, in phases that are no part of a step.
So each model's lines add up to the whole run. A line is written as soon as the GPU has finished
the update, because Ray kills its workers without warning.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from megatron.hotpath.formats.phases import PHASES, Phase
from megatron.hotpath.formats.record import End, Note, Start
from megatron.hotpath.job.loops import CORE
from megatron.hotpath.job.monitors.record import attempt, slots
from megatron.hotpath.job.monitors.record.recorder import Recorder
from megatron.hotpath.job.monitors.record.slots import OTHER, OTHER_MODELS, OUTSIDE
from megatron.hotpath.job.step import graph_capture, phases

_BETWEEN = [slot + offset for slot in slots.NO_PART_OF_A_STEP for offset in (0, slots.WAIT)]
# The kernel's counters for a longer time between two steps are left out of the next step's.
_LONG_GAP_SECONDS = 0.02


class CoreRecorder(Recorder):
    def __init__(self, directory: Any, start: Start, *more: Any, **options: Any) -> None:
        self._start, self._in_step = start, False
        super().__init__(directory, start, *more, **options)
        # For each model, the seconds by slot that its next line must add. 0 is for a new model.
        self._owed: dict[int, list[float]] = {0: [0.0] * slots.COUNT}
        self._begin_line(OUTSIDE)
        self._spent[slots.IDLE] = 0.0

    def enter(self, phase: Phase) -> None:
        self.thread = threading.get_ident()
        super().enter(phase)
        if phase is Phase.OPTIMIZER and self._device:  # the host is about to wait for the norm
            self._writer.wake_at_the_gate()

    def close(self, notes: Sequence[Note] = ()) -> None:
        self._device, device = None, self._device  # the GPU may have failed, or be gone
        self._switch(self.slot)
        self._device = device
        self._owe(OUTSIDE)
        super().close(
            [
                End(model, _by_phase(owed), step=phases.step, mark=self._start.mark)
                for model, owed in self._owed.items()
                if model
            ]
        )

    def _read_the_gpu(self) -> Callable[[], None] | None:
        if (device := self._device) is None:
            return None

        def read() -> None:
            with suppress(RuntimeError):  # after a CUDA error, the host's times still stand
                graph_capture.outside_graph_capture(device.collect)

        return read

    def _begin_step(self) -> None:
        self._in_step, self._chunks = True, len(CORE.model()) or 1
        if self._device:
            self._device.follow_the_current_stream()
        self._switch(OTHER)
        if sum(self._spent) > _LONG_GAP_SECONDS:
            self._writer.forget_the_counters()

    def _end_step(self) -> None:
        self._in_step = False
        if CORE.step_is_whole:
            self._write_the_line()
        else:
            self._owe(OUTSIDE)
            if self._device:
                self._device.drop_step()
        self._begin_line(OUTSIDE)

    def _write_the_line(self) -> None:
        model = phases.model
        if model not in self._owed:
            self._owed[model] = self._owed[0][:]
            self.notes.append(attempt.describe_model(self._start))
        step = self._finished_step()
        step.model, step.thread, step.carried = model, threading.get_native_id(), self._owed[model]
        self._owed[model] = []
        self._owe(OTHER_MODELS)
        self._owed[model] = [0.0] * slots.COUNT
        self._write(step)

    def _owe(self, step_as: int) -> None:
        """Add the time of the line under way to the models that do not get that line."""
        between = [(slot, self._spent[slot]) for slot in _BETWEEN if self._spent[slot]]
        in_step = sum(self._spent) - sum([seconds for _, seconds in between])
        for owed in filter(None, self._owed.values()):
            owed[step_as] += in_step
            for slot, seconds in between:
                owed[slot] += seconds

    def _on_gc(self, event: str, details: object) -> None:
        if self._in_step:  # a collection in a rollout is part of the rollout
            super()._on_gc(event, details)


def _by_phase(seconds: list[float]) -> dict[str, int]:
    return {phase: us for phase, us in zip(PHASES, slots.fold(seconds).us, strict=True) if us}
