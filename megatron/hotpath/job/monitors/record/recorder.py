"""Records each step on the training thread. It only reads clocks, and never a file or the GPU."""

import gc
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from time import perf_counter

from megatron.hotpath.engine import banner
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.formats.pulse import GpuPosition
from megatron.hotpath.formats.record import Note, Start
from megatron.hotpath.job.monitors.record import slots
from megatron.hotpath.job.monitors.record.device_timeline import DeviceTimeline
from megatron.hotpath.job.monitors.record.lines import FinishedStep, Times
from megatron.hotpath.job.monitors.record.slots import (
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
from megatron.hotpath.job.monitors.record.writer import Allocator, Writer
from megatron.hotpath.job.step import phases
from megatron.hotpath.job.step.clock import DeviceClock

_ITERATION, _GATE = Phase.ITERATION, Phase.GATE  # an enum's members are slow to look up
# One pass in this many. It is a prime, so that every microbatch and chunk gets sampled.
SAMPLE_EVERY = 37


class Recorder(phases.Listener):
    """Adds up a step's time by slot (see slots.py). Create and use it on the training thread."""

    order = phases.Order.TIMING

    def __init__(
        self,
        directory: Path | None,
        start: Start,
        clock: DeviceClock | None = None,
        allocator: Allocator | None = None,
        sample_waits: bool = False,
        sees_updates: bool = True,
        gpu: int | None = None,
    ) -> None:
        self._sees_updates = sees_updates  # the loop marks the optimizer's phase
        self.thread = threading.get_ident()
        self.slot = IDLE
        self.steps = 0  # recorded so far
        # On a GPU, a pair of events around each of a layer's collectives would cost milliseconds.
        # So waits inside a pass are timed only in a few sampled passes, the same on all ranks. That
        # is enough to tell which member of a group is slow.
        self.frequent_waits = self._usual_waits = slots.timed_waits(in_compute=clock is None)
        self.sampling = False
        # This step's counts; the loop adds those that only it knows.
        self.counts: dict[str, int] = {}
        self.expert_tokens = 0  # in this step
        self.notes: list[Note] = []  # they are written with the next step that ends
        self.save_seconds: dict[str, float] | None = None
        self.compiling = False  # a compile's garbage collections are part of the compile
        self._passes_begun = dict.fromkeys(COMPUTE, 0) if sample_waits and clock else {}
        self._chunks = start.chunks
        self.rare_waits = slots.timed_waits(in_compute=True)
        self._leads_to = slots.transitions(on_device=clock is not None, pipelined=start.stages > 1)
        self._device = DeviceTimeline(clock) if clock else None
        self._writer = Writer(directory, start, allocator, gpu, self._read_the_gpu())
        self._outer: list[int] = []
        self._spent = [0.0] * slots.COUNT
        self._passes: list[slots.PassEnd] = []
        self._forwards = self._gc_pauses = self._sampled = 0
        self._outer_exception = sys.exception()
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
                # This costs nothing here: the host is about to wait for the GPU.
                self._device.collect()
                self._writer.wake_at_the_gate()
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

    def check_working(self, steps: int) -> None:
        if not self.steps:
            banner.fault("step-record", f"none of the first {steps} steps was recorded")

    def enter_wait(self, rare: bool = False) -> None:
        """Begin a wait, in a slot for which `frequent_waits` or `rare_waits` is true."""
        self._switch(self.slot + (WAIT if rare or self._usual_waits[self.slot] else SAMPLED))

    def exit_wait(self) -> None:
        self._switch(self.slot % WAIT)

    def own_seconds(self) -> float:
        """Return the step's time so far in the current phase, without its waits."""
        return self._spent[self.slot] + perf_counter() - self._gc_seconds - self._since

    def gpu_position(self) -> GpuPosition | None:
        return self._device.position() if self._device and self.slot != IDLE else None

    def _read_the_gpu(self) -> Callable[[], None] | None:
        """Return a function with which the writer's thread may read the GPU's times, or None."""
        return None

    def close(self, notes: Sequence[Note] = ()) -> None:
        gc.callbacks.remove(self._on_gc)
        if self._device:
            with suppress(RuntimeError):  # after a CUDA error, the host's times still stand
                self._device.drain()
        self._writer.close(notes)

    def _sample(self, on: bool) -> None:
        self.sampling, self.frequent_waits = on, self.rare_waits if on else self._usual_waits

    def _begin_step(self) -> None:
        if self._device:
            self._device.follow_the_current_stream()
        self._begin_line(OTHER)

    def _begin_line(self, slot: int) -> None:
        self._spent, self._passes, self.counts = [0.0] * slots.COUNT, [], {}
        self._forwards = self._gc_pauses = self._sampled = self.expert_tokens = 0
        self._gc_before, self.save_seconds = self._gc_seconds, None
        if self._device:
            self._device.begin_step()
        self._switch(slot)

    def _end_step(self) -> None:
        # Leave out a step of --iterations-to-skip and a step that raised: their times mean nothing.
        skipped = self._sees_updates and not self._spent[OPTIMIZER]
        if not skipped and sys.exception() is self._outer_exception:
            self._write(self._finished_step())

    def _finished_step(self) -> FinishedStep:
        self._spent[GC] = self._gc_seconds - self._gc_before
        counts = {
            "microbatches": self._forwards // self._chunks,
            "gc_pauses": self._gc_pauses,
            "sampled_passes": self._sampled,
            "expert_tokens": self.expert_tokens,
            **self.counts,
        }
        host, watched = Times(self._spent, self._passes), phases.watched.pop(phases.step, "")
        step = FinishedStep(phases.step, time.time(), host, counts, watched)
        step.save_seconds, step.chunks = self.save_seconds, self._chunks
        if self.notes:
            step.notes, self.notes = self.notes, []
        return step

    def _write(self, step: FinishedStep) -> None:
        if self._device:
            self._device.end_step(step)
        self._writer.put(step)
        self.steps += 1

    def _switch(self, slot: int) -> None:
        # This clock stands still during a garbage collection, which is a phase of its own. Python
        # may collect as a call returns, so the pauses are read before the time.
        paused = self._gc_seconds
        now = perf_counter() - paused
        self._spent[self.slot] += now - self._since
        self._since = now
        self.slot = slot
        if self._device:
            self._device.mark(slot, now, paused)

    def _on_gc(self, event: str, _details: object) -> None:
        if event == "start":
            self._gc_began = 0.0 if self.compiling else perf_counter()
        elif self._gc_began:
            self._gc_seconds += perf_counter() - self._gc_began
            self._gc_pauses += 1
