"""The parts of a training step, and who wants to hear of them.

The `phases` patch reports them from Megatron's loop. NVTX ranges, the step record, timers and the
audit all listen here, so each of Megatron's functions is wrapped once.
"""

from collections.abc import Callable
from typing import Any

from megatron.hotpath.formats.phases import Phase


class Listener:
    """All calls come on the training thread, properly nested, even when a phase raises."""

    def enter(self, phase: Phase) -> None:
        pass

    def exit(self, phase: Phase) -> None:
        pass


listeners: list[Listener] = []
stack: list[Phase] = []  # outermost first; a phase called from within itself counts once
step = 0  # the iteration under way or last begun, numbered from 1 as in Megatron's log

# Who heard each open phase begin, so that a listener may come or go at any moment.
_audiences: list[list[Listener]] = []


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
