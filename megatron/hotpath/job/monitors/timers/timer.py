"""A timer with the methods of Megatron's, which queues CUDA events in place of waiting for the GPU.

Only a timer of level 0 keeps its barrier, and not in `training_log`. Megatron has such timers
around start-up, saves and evaluation. A script cannot rely on the barriers of any other timer,
since the log level turns those timers off.

A timer's totals only grow. It remembers each reader's total at that reader's last reset, so no
reader can reset another's figure.
"""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import distributed
from torch.cuda import is_initialized as on_gpu

from megatron.hotpath.base import console
from megatron.hotpath.job.step import frames, lazy
from megatron.hotpath.job.step.clock import DeviceClock, Event

_MOST_UNREAD = 32  # spans, so that a timer that nobody reads does not pile up events

WHY_IT_WAITS = "Timers are read, and compared across ranks, in the steps that print them."
_WHY_THE_LOG_WAITS = "A step that prints reads all its numbers in this one transfer."

_clocks: dict[int, DeviceClock] = {}  # an event belongs to the GPU it was first recorded on
os.register_at_fork(after_in_child=_clocks.clear)


class Mark(NamedTuple):
    clock: DeviceClock
    event: Event


def mark_device() -> Mark | None:
    """Queue a CUDA event on the current stream, or return None. CUDA must be initialised.

    Only the training thread and autograd's thread get an event. On any other thread, CUDA's current
    device is GPU 0 whatever the rank, and an event there could spoil a graph capture.
    """
    training = threading.get_ident() == threading.main_thread().ident
    if not training and torch._C._current_graph_task_id() < 0:
        return None
    index = torch.cuda.current_device()
    if (clock := _clocks.get(index)) is None:
        # Before Megatron picks this rank's GPU, an event would cost every rank a context on GPU 0.
        if not torch._C._cuda_hasPrimaryContext(index):
            return None
        clock = _clocks[index] = DeviceClock(torch.cuda)
    event = clock.mark()
    return None if event is None else Mark(clock, event)


def _seconds_between(start: Mark, end: Mark, wait: bool) -> float | None:
    """Return the GPU's time between two marks, and release their events.

    Return None, and keep the events, if the GPU has not reached them and we may not wait.
    """
    clock, pair = start.clock, (start.event, end.event)
    for event in pair:  # the two events may be on different streams
        if not clock.passed(event):
            if not wait or clock.capturing():
                return None
            with frames.explaining_waits(WHY_IT_WAITS):
                event.synchronize()
    seconds = max(clock.elapsed_ms(*pair), 0.0) / 1000
    clock.release(pair)
    return seconds


class Totals(NamedTuple):
    """A timer's totals in seconds, over its spans. A span runs from a start to a stop."""

    calls: float = 0
    time: float = 0.0  # each span's device time, or its host time if it has none
    host: float = 0.0
    device: float = 0.0


class Reader(NamedTuple):
    """Who is reading a timer. Each reader's resets are its own."""

    training_log: bool = False  # Megatron's log line, whose figures no script may disturb
    method: str = "elapsed"


reader = Reader()


@contextlib.contextmanager
def reading_as(**changes: Any) -> Iterator[None]:
    """Change the fields of the current `reader` during the block."""
    global reader
    before, reader = reader, reader._replace(**changes)
    try:
        yield
    finally:
        reader = before


class Timer:
    def __init__(self, name: str, strict: bool = False, barriers: bool = False) -> None:
        """Make a timer. If `strict`, it raises on an unpaired start or stop, as Megatron's does.

        Other timers only warn. They are dummies in stock Megatron, so a script with such a slip
        runs there, and must go on running.
        """
        self.name = name
        self.calls = 0
        self.read = False  # whether anyone has asked for `elapsed`
        self._strict, self._barriers = strict, barriers
        self._barrier_group = None
        self._warned = False
        self._started = False
        self._began = 0.0
        self._mark: Mark | None = None
        self._host = self._device = 0.0
        self._correction = 0.0  # a span counts its host time until its device time is known
        self._unread: deque[tuple[float, Mark, Mark]] = deque()
        self._origin = 0.0  # the total at the last `reset`
        self._before_origin = 0  # how many of the unread spans ended before that reset
        self._total_at_reset: dict[Reader, float] = {}

    def start(self, barrier: bool = False) -> None:
        if self._started:
            self._unpaired("was started twice")
        if barrier:
            self._barrier()
        self._started = True
        self._mark = mark_device() if on_gpu() else None
        self._began = perf_counter()

    def stop(self, barrier: bool = False) -> None:
        if self._started:
            if barrier:
                self._barrier()
            self._started = False
            self.add(perf_counter() - self._began, self._mark)
        else:
            self._unpaired("was stopped without a start")

    def add(self, host: float, start: Mark | None) -> None:
        """Count a span that ends now, and that took `host` seconds on the host."""
        self.calls += 1
        self._host += host
        if start is not None and (end := mark_device()) and end.clock is start.clock:
            self._unread.append((host, start, end))
            if len(self._unread) >= _MOST_UNREAD:
                self._read_device_times(wait=False)

    def totals(self) -> Totals:
        """Return the totals of all finished spans. This waits until the GPU has finished them."""
        self._read_device_times(wait=True)
        return Totals(self.calls, self._host + self._correction, self._host, self._device)

    def elapsed(self, reset: bool = True, barrier: bool = False) -> float:
        self.read = True
        running = self._started
        if running:
            self.stop(barrier)
            self.calls -= 1  # the span goes on
        if reader.training_log:
            # The log needs its numbers next. That one read also brings the GPU past our events.
            with frames.explaining_waits(_WHY_THE_LOG_WAITS):
                lazy.read()
        total = self.totals().time
        if reset:
            since = self._total_at_reset.pop(reader, self._origin)
            self._total_at_reset[reader] = total  # reinserted, so that the latest reset is last
        else:
            since = self._total_at_reset.get(reader, self._latest_reset())
        if running:
            self.start(barrier)
        return total - since

    def reset(self) -> None:
        self._started = False
        self.set_elapsed(0.0)

    def set_elapsed(self, value: float) -> None:
        self._origin = self.active_time() - value
        self._before_origin = len(self._unread)
        self._total_at_reset.clear()

    def active_time(self) -> float:
        self._read_device_times(wait=False)
        return self._host + self._correction

    def set_barrier_group(self, barrier_group: Any) -> None:
        self._barrier_group = barrier_group

    def _barrier(self) -> None:
        if self._barriers and not reader.training_log:
            distributed.barrier(group=self._barrier_group)

    def __getstate__(self) -> dict[str, Any]:
        # Megatron copies configs that hold its timers, and CUDA events cannot be copied.
        return {**vars(self), "_mark": None, "_unread": deque(), "_before_origin": 0}

    def _latest_reset(self) -> float:
        """Return the total at the latest reset by a related reader, for one that never resets.

        Megatron calls `write` with reset=False and then `log`, which resets for both.
        """
        resets = [
            at
            for who, at in self._total_at_reset.items()
            if who.training_log == reader.training_log
        ]
        return resets[-1] if resets else self._origin

    def _read_device_times(self, wait: bool) -> None:
        while self._unread:
            host, start, end = self._unread[0]
            if (device := _seconds_between(start, end, wait)) is None:
                return
            self._unread.popleft()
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
