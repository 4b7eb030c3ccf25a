"""The training thread's share of the step record: it reads clocks, and never a file or the GPU."""

import gc
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from time import perf_counter

from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.formats.pulse import Stream
from megatron.hotpath.formats.record import Start
from megatron.hotpath.job.recording.clock import DeviceClock
from megatron.hotpath.job.recording.steps import slots
from megatron.hotpath.job.recording.steps.device_timeline import DeviceTimeline
from megatron.hotpath.job.recording.steps.lines import FinishedStep, Times
from megatron.hotpath.job.recording.steps.slots import (
    BETWEEN_PASSES,
    COMPUTE,
    FORWARD,
    GC,
    IDLE,
    OPTIMIZER,
    OTHER,
    SAMPLED,
    WAIT,
)
from megatron.hotpath.job.recording.steps.writer import Allocator, Writer
from megatron.hotpath.job.step import phases

_ITERATION, _GATE = Phase.ITERATION, Phase.GATE  # an enum's members are slow to look up
SAMPLE_EVERY = 37  # passes. A prime, so that each microbatch and chunk has its turn


class Recorder(phases.Listener):
    """Make and use it on the training thread."""

    order = phases.Order.RECORD

    def __init__(
        self,
        directory: Path,
        start: Start,
        clock: DeviceClock | None = None,
        allocator: Allocator | None = None,
        sample_waits: bool = False,
    ) -> None:
        self.thread = threading.get_ident()
        self.slot = IDLE
        self.steps = 0  # recorded so far
        # On a GPU, a pair of events around each of a layer's collectives would cost milliseconds.
        # So only a few passes are sampled, the same on all ranks, to tell a group's members apart.
        self.frequent_waits = self._usual_waits = slots.timed_waits(in_compute=clock is None)
        self.sampling = False
        self.counts: dict[str, int] = {}  # of this step; the loop adds what only it knows
        self._passes_begun = dict.fromkeys(COMPUTE, 0) if sample_waits and clock else {}
        self._chunks = start.chunks
        self.rare_waits = slots.timed_waits(in_compute=True)
        self._leads_to = slots.transitions(on_device=clock is not None, pipelined=start.stages > 1)
        self._device = clock and DeviceTimeline(clock)
        self._writer = Writer(directory, start, allocator)
        self._outer: list[int] = []
        self._spent = [0.0] * slots.COUNT
        self._passes: list[slots.PassEnd] = []
        self._forwards = self._gc_pauses = self._sampled = 0
        self._being_handled = sys.exception()
        # Seconds as floats: Python adds them faster than integers the size of nanoseconds.
        self._since = self._gc_seconds = self._gc_began = self._gc_before = 0.0
        gc.callbacks.append(self._on_gc)

    def enter(self, phase: Phase) -> None:
        slot = self.slot
        self._outer.append(slot)
        inner = self._leads_to[phase][slot]
        if inner != slot:
            self._switch(inner)
            if inner in self._passes_begun:
                self._passes_begun[inner] += 1
                self._sample(self._passes_begun[inner] % SAMPLE_EVERY == 0)
                self._sampled += self.sampling
            if inner == FORWARD:
                self._forwards += phases.microbatches * self._chunks or 1
            elif self._device and phase is _GATE:
                self._device.collect()  # free here: the host is about to wait for the GPU anyway
                self._writer.use_the_wait()
        elif phase is _ITERATION:
            self._begin_step()

    def exit(self, phase: Phase) -> None:
        outer, slot = self._outer.pop(), self.slot
        if outer != slot:
            self._switch(outer)
            if slot in COMPUTE and outer in BETWEEN_PASSES:
                self._passes.append(slots.pass_end(slot, self._spent))
                if self.sampling:
                    self._sample(False)
            elif phase is _ITERATION:
                self._end_step()

    def enter_wait(self, rare: bool = False) -> None:
        """Only in a slot for which `frequent_waits` or `rare_waits` is true."""
        self._switch(self.slot + (WAIT if rare or self._usual_waits[self.slot] else SAMPLED))

    def exit_wait(self) -> None:
        self._switch(self.slot % WAIT)

    def stream(self) -> Stream | None:
        return self._device.position() if self._device and self.slot != IDLE else None

    def close(self) -> None:
        gc.callbacks.remove(self._on_gc)
        if self._device:
            with suppress(RuntimeError):  # after a CUDA error, the host's times still stand
                self._device.drain()
        self._writer.close()

    def _sample(self, on: bool) -> None:
        self.sampling, self.frequent_waits = on, self.rare_waits if on else self._usual_waits

    def _begin_step(self) -> None:
        self._spent, self._passes, self.counts = [0.0] * slots.COUNT, [], {}
        self._forwards = self._gc_pauses = self._sampled = 0
        self._gc_before = self._gc_seconds
        if self._device:
            self._device.begin_step()
        self._switch(OTHER)

    def _end_step(self) -> None:
        # Neither one of --iterations-to-skip nor a step that raised says how long steps take.
        if not self._spent[OPTIMIZER] or sys.exception() is not self._being_handled:
            return
        self._spent[GC] = self._gc_seconds - self._gc_before
        counts = {
            "microbatches": self._forwards // self._chunks,
            "gc_pauses": self._gc_pauses,
            "sampled_passes": self._sampled,
            **self.counts,
        }
        host, watched = Times(self._spent, self._passes), phases.watched.pop(phases.step, "")
        step = FinishedStep(phases.step, time.time(), host, counts, watched)
        if self._device:
            self._device.end_step(step)
        self._writer.put(step)
        self.steps += 1

    def _switch(self, slot: int) -> None:
        # This clock stands still during a collection, which is a phase of its own. Python may
        # collect as a call returns, so the pauses are read before the time.
        paused = self._gc_seconds
        now = perf_counter() - paused
        self._spent[self.slot] += now - self._since
        self._since = now
        self.slot = slot
        if self._device:
            self._device.mark(slot, now, paused)

    def _on_gc(self, event: str, _details: object) -> None:
        if event == "start":
            self._gc_began = perf_counter()
        elif self._gc_began:
            self._gc_seconds += perf_counter() - self._gc_began
            self._gc_pauses += 1
