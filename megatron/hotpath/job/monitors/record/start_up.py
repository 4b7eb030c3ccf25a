"""Times start-up in parts, and the waits for other ranks in each part.

Megatron's own start-up timers end with a barrier, so they show every rank as equally slow.
"""

import contextlib
import functools
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from megatron.hotpath.engine import Call, Swap
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.loops import Loop
from megatron.hotpath.job.monitors.record import waits
from megatron.hotpath.job.step import phases

if TYPE_CHECKING:
    from megatron.hotpath.formats.record import Start

_started_before = False  # a job may restart inside its process, and then imports nothing


class StartUp(phases.Listener):
    """Adds up the time by part, from Megatron's `initialize` until the training loop begins."""

    # waits.py asks these of a recorder. Here every collective is timed, unless it is in another.
    rare_waits = frequent_waits = (True, False)
    sampling = False

    def __init__(self, is_restart: bool) -> None:
        self.thread = threading.get_ident()
        self.slot = 0  # 1 during a wait
        self._part, self._is_restart = "other", is_restart
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._wait_seconds: defaultdict[str, float] = defaultdict(float)
        self._began, self._since = time.time(), time.perf_counter()

    def enter(self, phase: Phase) -> None:
        if phase is Phase.FORWARD:  # the script runs the model in a loop of its own
            _stop_timing_waits()

    def enter_wait(self, rare: bool = False) -> None:
        self._add_time()
        self.slot = 1

    def exit_wait(self) -> None:
        self._add_time()
        self.slot = 0

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        self._add_time()
        outer, self._part = self._part, part
        try:
            yield
        finally:
            self._add_time()
            self._part = outer

    def add_to(self, start: "Start") -> None:
        """Put the parts in the record's start line."""
        self._add_time()
        if start.launched is not None and not self._is_restart:
            self._seconds["imports"] = max(0.0, self._began - start.launched)
        start.start_up_us = {part: round(1e6 * s) for part, s in self._seconds.items()}
        start.start_up_wait_us = {part: round(1e6 * s) for part, s in self._wait_seconds.items()}

    def _add_time(self) -> None:
        now = time.perf_counter()
        self._seconds[self._part] += now - self._since
        if self.slot:
            self._wait_seconds[self._part] += now - self._since
        self._since = now


_unclaimed: StartUp | None = None  # the latest start-up, until a training loop takes it


def _begin(loop: Loop, call: Call) -> None:
    global _started_before, _unclaimed
    _stop_timing_waits()
    waits.start_up = _unclaimed = StartUp(_started_before)
    phases.add(_unclaimed)
    _started_before = True


def _stop_timing_waits() -> None:
    if waits.start_up:
        phases.remove(waits.start_up)
        waits.start_up = None


def take() -> StartUp | None:
    """End the start-up, and return its times. None if the script did not start Megatron for us."""
    global _unclaimed
    _stop_timing_waits()
    timed, _unclaimed = _unclaimed, None
    return timed


def discard() -> None:
    take()


def _in_part(part: str, call: Call) -> contextlib.AbstractContextManager[None] | None:
    return _unclaimed.timing(part) if _unclaimed else None


def swaps(loop: Loop) -> Iterator[Swap]:
    """Yield the hooks for a loop's start-up. A part that a fork lacks counts as `other`."""
    named = loop.functions
    if not named.initialize:
        return
    yield loop.hook("initialize", _begin, provides="the parts of start-up")
    for part, target in (*named.start_up, ("checkpoint", named.load)):
        if target:
            hook = functools.partial(_in_part, part)
            yield Swap(target, hook=hook, loop=loop.module, optional=True)
