"""A timer with the methods of Megatron's, which neither waits for the device nor for other ranks.

Its totals only grow. Each reader remembers where it last stood, so none can reset another's figure.
"""

import contextlib
from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import Any, NamedTuple

from torch.cuda import is_initialized as on_gpu

from megatron.hotpath.base import console
from megatron.hotpath.job.recording.timers import events
from megatron.hotpath.job.recording.timers.events import Mark

_SETTLE_AT = 32  # spans; a timer that nobody reads must not hoard events


class Totals(NamedTuple):
    """In seconds."""

    calls: float = 0
    time: float = 0.0  # each span's device time, or its host time if it has none
    host: float = 0.0
    device: float = 0.0


class Asker(NamedTuple):
    training_log: bool = False  # Megatron's log line, whose figures no script may disturb
    method: str = "elapsed"


reader = Asker()


@contextlib.contextmanager
def reading_as(**changes: Any) -> Iterator[None]:
    global reader
    before, reader = reader, reader._replace(**changes)
    try:
        yield
    finally:
        reader = before


class Timer:
    def __init__(self, name: str, strict: bool = False) -> None:
        """A strict timer refuses unpaired calls, as Megatron's does. The others are dummies in
        stock Megatron, so a script with such a slip runs there, and must go on running."""
        self.name = name
        self.calls = 0
        self.read = False  # whether anyone has asked for `elapsed`
        self._strict = strict
        self._warned = False
        self._started = False
        self._began = 0.0
        self._mark: Mark | None = None
        self._host = self._device = 0.0
        self._correction = 0.0  # a span counts its host time until its device time is known
        self._unsettled: deque[tuple[float, Mark, Mark]] = deque()
        self._origin = 0.0  # the total at the last `reset`
        self._before_origin = 0  # unsettled spans that ended before it
        self._taken: dict[Asker, float] = {}  # the total at each reader's last reset

    def start(self, barrier: bool = False) -> None:
        if self._started:
            self._unpaired("was started twice")
        self._started = True
        self._mark = events.mark() if on_gpu() else None
        self._began = perf_counter()

    def stop(self, barrier: bool = False) -> None:
        if self._started:
            self._started = False
            self.add(perf_counter() - self._began, self._mark)
        else:
            self._unpaired("was stopped without a start")

    def add(self, host: float, start: Mark | None) -> None:
        """Count a span that ends now."""
        self.calls += 1
        self._host += host
        if start is not None and (end := events.mark()) and end.clock is start.clock:
            self._unsettled.append((host, start, end))
            if len(self._unsettled) >= _SETTLE_AT:
                self._settle(wait=False)

    def totals(self) -> Totals:
        """Of every finished span. Waits for the device to get through them."""
        self._settle(wait=True)
        return Totals(self.calls, self._host + self._correction, self._host, self._device)

    def elapsed(self, reset: bool = True, barrier: bool = False) -> float:
        self.read = True
        running = self._started
        if running:
            self.stop()
            self.calls -= 1  # the span goes on
        total = self.totals().time
        if reset:
            since = self._taken.pop(reader, self._origin)
            self._taken[reader] = total  # last in the dictionary, as the latest
        else:
            since = self._taken.get(reader, self._latest_reset())
        if running:
            self.start()
        return total - since

    def reset(self) -> None:
        self._started = False
        self.set_elapsed(0.0)

    def set_elapsed(self, value: float) -> None:
        self._origin = self.active_time() - value
        self._before_origin = len(self._unsettled)
        self._taken.clear()

    def active_time(self) -> float:
        self._settle(wait=False)
        return self._host + self._correction

    def set_barrier_group(self, barrier_group: Any) -> None:
        """There is no barrier."""

    def __getstate__(self) -> dict[str, Any]:
        # Megatron copies configs that hold its timers, and CUDA events cannot be copied.
        return {**vars(self), "_mark": None, "_unsettled": deque(), "_before_origin": 0}

    def _latest_reset(self) -> float:
        """Megatron calls `write` with reset=False and then `log`, which resets for both."""
        resets = [at for who, at in self._taken.items() if who.training_log == reader.training_log]
        return resets[-1] if resets else self._origin

    def _settle(self, wait: bool) -> None:
        while self._unsettled:
            host, start, end = self._unsettled[0]
            if (device := events.seconds_between(start, end, wait)) is None:
                return
            self._unsettled.popleft()
            self._device += device
            self._correction += device - host
            if self._before_origin:
                self._before_origin -= 1
                self._origin += device - host

    def _unpaired(self, what: str) -> None:
        if self._strict:
            raise AssertionError(f"timer {self.name!r} {what}")
        if not self._warned:
            self._warned = True
            console.warn(f"timer {self.name!r} {what}; such spans are left out of its figures")
