"""Times a step on the GPU, with one CUDA event on the training stream at each change of slot.

The time between two events covers the kernels, the waits for other streams, and the idling while
the host was late. A host delay that queued work hid does not show, since it cost nothing.
"""

import threading
import time
from collections import deque
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

from megatron.hotpath.formats.phases import PHASES
from megatron.hotpath.formats.pulse import GpuPosition
from megatron.hotpath.job.monitors.record import slots
from megatron.hotpath.job.monitors.record.lines import FinishedStep, Times
from megatron.hotpath.job.step.clock import DeviceClock, Event

# The slot that begins, its event, the host's time without GC pauses, and the GC pauses so far. It
# is a plain tuple, which is the cheapest to make on the training thread.
Mark = tuple[int, Event, float, float]

MAX_MARKS = 16_384  # in one step; past that the step keeps its host times only
MAX_UNREAD_STEPS = 16
# The GPU's queue counts as empty if it holds less work than the larger of these: a time, and a
# share of the pass.
_EMPTY_SECONDS, _EMPTY_SHARE = 0.001, 0.05
_DRAIN_SECONDS = 2.0  # a job that is dying of a hung collective must still be able to exit


class _DeviceTimes(NamedTuple):
    times: Times
    starved_seconds: float  # in passes that the GPU finished as soon as the host did


class DeviceTimeline:
    def __init__(self, clock: DeviceClock) -> None:
        self._clock = clock
        self._stream = clock.current_stream()
        self._marks: list[Mark] = []
        self._complete = True
        self._unread: deque[tuple[FinishedStep, list[Mark]]] = deque()
        self._reading = threading.Lock()  # the writer's thread may read the steps too

    def begin_step(self) -> None:
        self._marks, self._complete = [], True

    def follow_the_current_stream(self) -> None:
        self._stream = self._clock.current_stream()

    def mark(self, slot: int, host_s: float, gc_s: float) -> None:
        event = self._clock.mark(self._stream) if len(self._marks) < MAX_MARKS else None
        if event is None:
            self._complete = False
        else:
            self._marks.append((slot, event, host_s, gc_s))

    def end_step(self, step: FinishedStep) -> None:
        if self._complete:
            step.awaits_device = True
            self._unread.append((step, self._marks))
        else:
            self.drop_step()
        self.collect()
        if len(self._unread) > MAX_UNREAD_STEPS:
            with self._reading:
                if self._unread:
                    self._finish_oldest(read=False)

    def drop_step(self) -> None:
        self._clock.release(mark[1] for mark in self._marks)

    def collect(self) -> None:
        """Read the times of the earlier steps that the GPU has finished."""
        if self._unread and self._reading.acquire(blocking=False):
            try:
                while self._unread and self._clock.passed(self._unread[0][1][-1][1]):
                    self._finish_oldest(read=True)
            finally:
                self._reading.release()

    def position(self) -> GpuPosition | None:
        """Return how far the GPU has got in this step, or None if it has caught up with the host.

        The watchdog calls this in a stall, and never during a graph capture.
        """
        marks = self._marks[:]
        if not self._complete or not marks or marks[-1][1].query():
            return None
        passed = [mark[0] for mark in takewhile(lambda mark: mark[1].query(), marks)]
        between = slots.BETWEEN_PASSES
        passes = sum(
            a in between and b < slots.WAIT and b not in between for a, b in pairwise(passed)
        )
        slot = passed[-1] if passed else slots.OPTIMIZER  # still in the previous step
        return GpuPosition(
            PHASES[slot % slots.WAIT], passes, slot >= slots.WAIT or slot == slots.SCHEDULE
        )

    def drain(self) -> None:
        """Wait briefly for the GPU to finish the unread steps, and read them."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        self.collect()
        while self._unread and time.monotonic() < deadline:
            time.sleep(0.005)
            self.collect()

    def _finish_oldest(self, *, read: bool) -> None:
        step, marks = self._unread[0]
        if read:
            step.device, step.starved_seconds = self._read(marks)
        step.awaits_device = False
        self._unread.popleft()
        self._clock.release([mark[1] for mark in marks])

    def _read(self, marks: list[Mark]) -> _DeviceTimes:
        """Return a finished step's times on the GPU, from its events."""
        elapsed_ms = self._clock.elapsed_ms
        spans = [elapsed_ms(start[1], end[1]) / 1000 for start, end in pairwise(marks)]
        # How far the GPU was behind the host at each mark. Where the lag is least, the queue was
        # empty.
        lags = [
            device_s - (host_s + gc_s)
            for device_s, (_, _, host_s, gc_s) in zip(
                accumulate(spans, initial=0.0), marks, strict=True
            )
        ]
        empty = min(lags)
        spent, passes = [0.0] * slots.COUNT, []
        in_pass = starved = 0.0
        for ((slot, _, _, paused), (next_slot, _, _, paused_after)), span, (lag, lag_after) in zip(
            pairwise(marks), spans, pairwise(lags), strict=True
        ):
            spent[slot] += span
            if paused_after > paused:
                # Work that is already queued hides a garbage collection until that work runs out.
                exposed = min(span, max(0.0, paused_after - paused - (lag - empty)))
                spent[slots.GC] += exposed
                spent[slot] -= exposed
            if slot % slots.WAIT in slots.COMPUTE:
                in_pass += span
            if slot in slots.COMPUTE and next_slot in slots.BETWEEN_PASSES:
                passes.append(slots.pass_end(slot, spent))
                if lag_after - empty < max(_EMPTY_SECONDS, _EMPTY_SHARE * in_pass):
                    starved += in_pass
                in_pass = 0.0
        return _DeviceTimes(Times(spent, passes), starved)
