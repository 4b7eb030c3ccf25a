"""Tracks which phases of the step are open, and calls the listeners as each begins and ends.

The `phases` patch reports the phases from the training loop. NVTX ranges, the step record, the
watchdog, the profiler and the audit are all listeners, so none of them wraps those functions.
"""

import bisect
import contextlib
import enum
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any

from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.step import stacks

stacks.declare(__file__, stacks.Role.HIDDEN)

_FORWARD = Phase.FORWARD  # an enum's members are slow to look up


class Order(enum.IntEnum):
    """Listeners are called in this order when a phase begins, and in reverse when it ends."""

    SETUP = enum.auto()  # adds or removes other listeners
    PROFILING = enum.auto()  # before the ranges, so that a profile holds them
    RANGES = enum.auto()
    DEFAULT = enum.auto()
    TIMING = enum.auto()  # late, so that a step's time leaves out what the others print or export
    WORK = enum.auto()  # does work that should count in the step's time


class Listener:
    """Is called on the training thread. Each `enter` gets its `exit`, even if the phase raises."""

    order = Order.DEFAULT

    def enter(self, phase: Phase) -> None:
        pass

    def exit(self, phase: Phase) -> None:
        pass

    def check_working(self, steps: int) -> None:
        """Called once, after that many steps, to report if the listener has done nothing."""


listeners: list[Listener] = []
stack: list[Phase] = []  # the open phases, outermost first. A phase inside itself counts once
step = 0  # the iteration under way or last begun, numbered from 1 as in Megatron's log
microbatches = 0  # how many this FORWARD holds, if it is a CUDA graph of the whole iteration
model = 1  # the number of the model that the step trains, in a loop that has several
thread: int | None = None  # if set, the phases of every other thread are ignored
forward_passes = 0  # how many have begun
watched: dict[int, str] = {}  # for each step that a monitor slows, its name. The record marks these

# For each open phase, the listeners whose `enter` was called. Only they get `exit`, even if
# listeners are added or removed meanwhile.
_entered: list[list[Listener]] = []


def add(listener: Listener) -> None:
    if listener not in listeners:
        bisect.insort(listeners, listener, key=lambda each: each.order)


def remove(listener: Listener) -> None:
    if listener in listeners:
        listeners.remove(listener)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    add(listener)
    try:
        yield
    finally:
        remove(listener)


def enter(phase: Phase) -> None:
    global forward_passes
    forward_passes += phase is _FORWARD
    if thread and get_ident() != thread:
        return
    entered: list[Listener] = []
    stack.append(phase)
    _entered.append(entered)
    for listener in tuple(listeners):
        listener.enter(phase)
        entered.append(listener)


def leave(phase: Phase) -> None:
    """Close `phase`, if it is open, with anything left open inside it."""
    if thread and get_ident() != thread:
        return
    while phase in stack:
        try:
            for listener in reversed(_entered.pop()):
                listener.exit(stack[-1])
        finally:
            stack.pop()


@contextlib.contextmanager
def during(phase: Phase) -> Iterator[None]:
    """Open a phase for the length of the block, unless it is open already."""
    if phase in stack:
        yield
        return
    try:
        enter(phase)
        yield
    finally:
        leave(phase)


def run(phase: Phase, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function in a phase. This is quicker than `during`."""
    if phase in stack:
        return function(*args, **kwargs)
    try:
        enter(phase)
        return function(*args, **kwargs)
    finally:
        leave(phase)
