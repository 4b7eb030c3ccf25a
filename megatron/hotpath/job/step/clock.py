"""Measures GPU time without a wait, with pooled CUDA events that are read once they have passed.

    clock = device_clock()                  # None without a GPU: the host clock is all there is
    start = clock.mark(); ...; end = clock.mark()
    if clock.passed(end):                   # later; never blocks
        ms = clock.elapsed_ms(start, end)
        clock.release([start, end])

Use a clock from threads that launch work, or else through graph_capture.py: a query made while
another thread captures a CUDA graph would spoil the capture.
"""

import sys
from collections.abc import Iterable
from typing import Any

Event = Any  # torch.cuda.Event


class DeviceClock:
    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._free: list[Event] = []
        self.capturing = cuda.is_current_stream_capturing

    def current_stream(self) -> Any:
        return self._cuda.current_stream()

    def mark(self, stream: Any = None) -> Event | None:
        """Queue an event, or return None during graph capture, where it could never be read.

        Looking up the current stream costs more than the event: pass one where it is known.
        """
        if self.capturing():
            return None
        try:
            event = self._free.pop()
        except IndexError:
            event = self._cuda.Event(enable_timing=True)
        event.record(stream)
        return event

    def passed(self, event: Event) -> bool:
        """Return whether the GPU has reached the event, and so all earlier ones on its stream."""
        return not self.capturing() and bool(event.query())

    def elapsed_ms(self, start: Event, end: Event) -> float:
        """Return the time between two events, both of which must have passed."""
        return float(start.elapsed_time(end))

    def release(self, events: Iterable[Event | None]) -> None:
        """Hand events back for reuse, whether or not they have passed."""
        self._free += [event for event in events if event is not None]


def device_clock() -> DeviceClock | None:
    """Return a clock for this process's GPU, or None if it has not initialised CUDA."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    return DeviceClock(torch.cuda)
