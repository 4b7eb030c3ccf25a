"""A step as the GPU saw it: one event on the training stream at each change of slot.

The time between two events covers the kernels, the waits for other streams, and the idling while
the host was late. A host delay that queued work hid does not show, and it cost nothing.
"""

import time
from collections import deque
from itertools import accumulate, pairwise, takewhile

from megatron.hotpath.formats.phases import PHASES
from megatron.hotpath.formats.pulse import Stream
from megatron.hotpath.job.recording.clock import DeviceClock, Event
from megatron.hotpath.job.recording.steps import slots
from megatron.hotpath.job.recording.steps.lines import FinishedStep, Times

# The slot that begins, its event, the host's time less GC pauses, and those pauses so far.
Mark = tuple[int, Event, float, float]

MAX_MARKS = 16_384  # in one step; past that the step keeps its host times only
MAX_UNREAD_STEPS = 16
# The queue counts as empty with less than this in it: seconds, or else a share of the pass.
_EMPTY_SECONDS, _EMPTY_SHARE = 0.001, 0.05
_DRAIN_SECONDS = 2.0  # a job that is dying of a hung collective must still be able to exit


class DeviceTimeline:
    def __init__(self, clock: DeviceClock) -> None:
        self._clock = clock
        self._stream = clock.current_stream()
        self._marks: list[Mark] = []
        self._whole = True
        self._unread: deque[tuple[FinishedStep, list[Mark]]] = deque()

    def begin_step(self) -> None:
        self._stream = self._clock.current_stream()
        self._marks, self._whole = [], True

    def mark(self, slot: int, host_s: float, gc_s: float) -> None:
        event = self._clock.mark(self._stream) if len(self._marks) < MAX_MARKS else None
        if event is None:
            self._whole = False
        else:
            self._marks.append((slot, event, host_s, gc_s))

    def end_step(self, step: FinishedStep) -> None:
        self.collect()
        if self._whole:
            step.awaits_device = True
            self._unread.append((step, self._marks))
        else:
            self._clock.release(mark[1] for mark in self._marks)
        if len(self._unread) > MAX_UNREAD_STEPS:
            self._settle_oldest(read=False)

    def collect(self) -> None:
        """Read the earlier steps that the GPU has finished."""
        while self._unread and self._clock.passed(self._unread[0][1][-1][1]):
            self._settle_oldest(read=True)

    def position(self) -> Stream | None:
        """For the watchdog's thread, in a stall. None unless the GPU is behind the host."""
        marks = self._marks[:]
        if not self._whole or not marks or marks[-1][1].query():
            return None  # and after a graph's capture has begun, a query would spoil it
        passed = [mark[0] for mark in takewhile(lambda mark: mark[1].query(), marks)]
        between = slots.BETWEEN_PASSES
        passes = sum(
            a in between and b < slots.WAIT and b not in between for a, b in pairwise(passed)
        )
        slot = passed[-1] if passed else slots.OPTIMIZER  # of the step before
        return Stream(
            PHASES[slot % slots.WAIT], passes, slot >= slots.WAIT or slot == slots.SCHEDULE
        )

    def drain(self) -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        self.collect()
        while self._unread and time.monotonic() < deadline:
            time.sleep(0.005)
            self.collect()

    def _settle_oldest(self, *, read: bool) -> None:
        step, marks = self._unread.popleft()
        if read:
            step.device, step.starved_seconds = self._read(marks)
        step.awaits_device = False
        self._clock.release(mark[1] for mark in marks)

    def _read(self, marks: list[Mark]) -> tuple[Times, float]:
        """And the seconds in passes that the GPU finished as soon as the host did."""
        elapsed_ms = self._clock.elapsed_ms
        spans = [elapsed_ms(start[1], end[1]) / 1000 for start, end in pairwise(marks)]
        # How far the GPU was behind the host at each mark. At its least, the queue was empty.
        lags = [
            device_s - (host_s + gc_s)
            for device_s, (_, _, host_s, gc_s) in zip(
                accumulate(spans, initial=0.0), marks, strict=True
            )
        ]
        empty = min(lags)
        spent, passes = [0.0] * slots.COUNT, []
        in_pass = starved = 0.0
        for (start, end), span, (lag, lag_after) in zip(
            pairwise(marks), spans, pairwise(lags), strict=True
        ):
            # Work already queued hides a collection for as long as it lasts.
            exposed = min(span, max(0.0, end[3] - start[3] - (lag - empty)))
            spent[slots.GC] += exposed
            spent[start[0]] += span - exposed
            in_pass += span if start[0] % slots.WAIT in slots.COMPUTE else 0.0
            if start[0] in slots.COMPUTE and end[0] in slots.BETWEEN_PASSES:
                passes.append(slots.pass_end(start[0], spent))
                if lag_after - empty < max(_EMPTY_SECONDS, _EMPTY_SHARE * in_pass):
                    starved += in_pass
                in_pass = 0.0
        return Times(spent, passes), starved
