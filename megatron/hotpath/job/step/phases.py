"""The phases of the step under way, and who wants to hear of them.

The `phases` patch reports them from the training loop. NVTX ranges, the step record, the profiler
and the audit all listen here, so each of Megatron's functions is wrapped once.
"""

import bisect
import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import Any

from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.step import stacks

stacks.leave_out(__file__)


class Order(enum.IntEnum):
    """Listeners hear of a phase's beginning in this order, and of its end in the reverse."""

    CAPTURE = enum.auto()
    PROFILER = enum.auto()  # so that its capture holds the others' ranges
    RANGES = enum.auto()
    FIRST_STEPS = enum.auto()
    AUDIT = enum.auto()
    RECORD = enum.auto()  # so that a step's time leaves out what the others print or export
    WATCHDOG = enum.auto()  # likewise
    GARBAGE = enum.auto()  # so that the record counts a collection in its step


class Listener:
    """All calls come on the training thread, properly nested, even when a phase raises."""

    order: Order

    def enter(self, phase: Phase) -> None:
        pass

    def exit(self, phase: Phase) -> None:
        pass


listeners: list[Listener] = []
stack: list[Phase] = []  # outermost first; a phase called from within itself counts once
step = 0  # the iteration under way or last begun, numbered from 1 as in Megatron's log
microbatches = 0  # in this FORWARD, if it is a CUDA graph of the whole iteration
watched: dict[int, str] = {}  # steps that a tool slows down, and its name, for the record to mark

# Who heard each open phase begin, so that a listener may come or go at any moment.
_audiences: list[list[Listener]] = []


def add(listener: Listener) -> None:
    if listener not in listeners:
        bisect.insort(listeners, listener, key=lambda each: each.order)


def remove(listener: Listener) -> None:
    if listener in listeners:
        listeners.remove(listener)


@contextlib.contextmanager
def heard_by(listener: Listener) -> Iterator[None]:
    add(listener)
    try:
        yield
    finally:
        remove(listener)


def enter(phase: Phase) -> None:
    audience: list[Listener] = []
    stack.append(phase)
    _audiences.append(audience)
    for listener in tuple(listeners):
        listener.enter(phase)
        audience.append(listener)


def leave(phase: Phase) -> None:
    """Close `phase`, if it is open, with anything left open inside it."""
    while phase in stack:
        try:
            for listener in reversed(_audiences.pop()):
                listener.exit(stack[-1])
        finally:
            stack.pop()


def run(phase: Phase, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if phase in stack:
        return function(*args, **kwargs)
    try:
        enter(phase)
        return function(*args, **kwargs)
    finally:
        leave(phase)
