"""Tells Megatron's own training loops from a user's code.

Two of our changes could break code that we have not read: a number that is still on the device is
not a real float, and a check that is put off raises later. So we make them only where the stack
shows that such code cannot notice. Anywhere else it gets what stock Megatron gives it.
"""

import contextlib
import dis
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from megatron.hotpath.job.step import late

_OURS = __name__.partition("job.")[0]
# Megatron's modules and ours, and those whose decorators stand between their functions.
_KNOWN = ("megatron.", "torch.", "contextlib", "nvtx.", "nemo.lens.")

# By module:function. Each loop can say who, if anyone, is shown its numbers later in the step.
loops: dict[str, Callable[[], str]] = {}
steps: set[str] = set()  # they ask the rerun state machine before they update the weights

waiting_for = ""  # for the audit: on whose account the host is waiting just now


def name_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}"


def _outwards(frame: FrameType | None) -> Iterator[tuple[str, FrameType]]:
    while frame is not None:
        yield name_of(frame), frame
        frame = frame.f_back


def nearest(beyond: str = "") -> str:
    """The nearest caller that is not ours, nor in the module `beyond`."""
    skipped = (_OURS, f"{beyond}:")
    return next((n for n, _ in _outwards(sys._getframe(1)) if not n.startswith(skipped)), "")


def foreign(function: Any) -> str:
    """The name of a user's function that stands in for this one or wraps it, if there is one."""
    while function is not None:
        home = getattr(function, "__globals__", {}).get("__name__")
        if home is None:
            return f"a {type(function).__name__} object"
        if not home.startswith(_KNOWN):
            return f"{home}:{function.__code__.co_name}"
        function = getattr(function, "__wrapped__", None)
    return ""


def onlooker() -> str:
    """Who, other than Megatron's loop, can see what the caller returns. Empty if nobody can."""
    for name, _ in _outwards(sys._getframe(1)):
        if name in loops:
            return loops[name]()
        if not name.startswith(_KNOWN):
            return name
    return "a loop that hotpath does not know"


@functools.cache
def _in_a_try_or_with(code: CodeType, offset: int) -> bool:
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return any(entry.start <= offset < entry.end for entry in entries)


def catcher(training_thread: int) -> str:
    """A user's function inside the loop that might catch what the caller raises, if any."""
    stacks = [sys._getframe(1)]
    if threading.get_ident() != training_thread:  # autograd raises it again on that thread
        stacks.append(sys._current_frames()[training_thread])
    for innermost in stacks:
        for name, frame in _outwards(innermost):
            if name in loops:
                return ""
            if not name.startswith(_KNOWN) and _in_a_try_or_with(frame.f_code, frame.f_lasti):
                return name
    return ""


@contextlib.contextmanager
def waiting(reason: str) -> Iterator[None]:
    global waiting_for
    waiting_for = reason
    try:
        yield
    finally:
        waiting_for = ""


def number(tensor: torch.Tensor) -> late.Late | float:
    """The tensor's value: later if only Megatron's loop will see it, and else now."""
    value = late.Late(tensor)
    if not (who := onlooker()):
        return value
    with waiting(f"This number is read at once, because {who} can see it and needs a real float."):
        return float(value)
