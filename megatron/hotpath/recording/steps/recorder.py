"""The training thread's share of the step record: it reads clocks, and never a file or the GPU."""

import gc
import threading
import time
from collections.abc import Callable
from pathlib import Path
from time import perf_counter_ns

from megatron.hotpath.record_format import PHASES, Start
from megatron.hotpath.recording.clock import DeviceClock
from megatron.hotpath.recording.steps import slots
from megatron.hotpath.recording.steps.device_timeline import DeviceTimeline
from megatron.hotpath.recording.steps.slots import GC, IDLE, OTHER, WAIT
from megatron.hotpath.recording.steps.writer import FinishedStep, Writer

_FORWARD_SLOT = PHASES.index("forward")


class Recorder:
    """Make and use it on the training thread."""

    def __init__(
        self,
        directory: Path,
        start: Start,
        clock: DeviceClock | None = None,
        allocator_retries: Callable[[], int] | None = None,
    ) -> None:
        self.thread = threading.get_ident()
        self.slot = IDLE
        # On a GPU, a pair of events around each of a layer's collectives would cost milliseconds.
        self.times_frequent_waits = slots.timed_waits(in_compute=clock is None)
        self.times_rare_waits = slots.timed_waits(in_compute=True)
        self._leads_to = slots.transitions(on_device=clock is not None, pipelined=start.stages > 1)
        self._device = clock and DeviceTimeline(clock)
        self._writer = Writer(directory, start, allocator_retries)
        self._outer: list[int] = []
        self._spent = [0] * slots.COUNT
        self._step = self._since = self._microbatches = 0
        self._gc_ns = self._gc_began = self._gc_pauses = self._gc_ns_before = 0
        gc.callbacks.append(self._on_gc)

    def begin_step(self, step: int) -> None:
        self._step = step
        self._spent = [0] * slots.COUNT
        self._microbatches = self._gc_pauses = 0
        self._gc_ns_before = self._gc_ns
        self._outer.clear()
        if self._device:
            self._device.begin_step()
        self._switch(OTHER)

    def end_step(self) -> None:
        if self.slot == IDLE:
            return
        self._switch(IDLE)
        self._spent[GC] = self._gc_ns - self._gc_ns_before
        step = FinishedStep(
            self._step, time.time(), self._spent, self._microbatches, self._gc_pauses
        )
        if self._device:
            self._device.end_step(step)
        self._writer.put(step)

    def enter(self, phase: str) -> None:
        slot = self.slot
        self._outer.append(slot)
        inner = self._leads_to[phase][slot]
        if inner == slot:
            return
        self._switch(inner)
        if inner == _FORWARD_SLOT:
            self._microbatches += 1
        elif self._device and phase == "gate":
            self._device.collect()  # free here: the host is about to wait for the GPU anyway

    def enter_wait(self) -> None:
        """Only where one of the `times_*_waits` lists allows it."""
        self._outer.append(self.slot)
        self._switch(self.slot + WAIT)

    def exit(self) -> None:
        if self._outer and (outer := self._outer.pop()) != self.slot:
            self._switch(outer)

    def close(self) -> None:
        """Write what is finished. A step under way is dropped."""
        self.slot = IDLE
        self._outer.clear()
        if self._on_gc in gc.callbacks:
            gc.callbacks.remove(self._on_gc)
        try:
            if self._device:
                self._device.drain()
        finally:
            self._writer.close()

    def _switch(self, slot: int) -> None:
        # This clock stands still during a collection, which is a phase of its own. Python may
        # collect as a call returns, so the pauses are read before the time.
        paused = self._gc_ns
        now = perf_counter_ns() - paused
        self._spent[self.slot] += now - self._since
        self._since = now
        self.slot = slot
        if self._device:
            self._device.mark(slot, now, paused)

    def _on_gc(self, event: str, _details: object) -> None:
        if event == "start":
            self._gc_began = perf_counter_ns()
        elif self._gc_began:
            self._gc_ns += perf_counter_ns() - self._gc_began
            self._gc_pauses += 1
