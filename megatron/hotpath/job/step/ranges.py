"""NVTX ranges that stay balanced.

NVTX keeps a stack per thread, so we do too. A range is closed if and only if it was opened,
whatever the switch says by then, and closing one closes any that an exception left open inside it.
"""

import importlib
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

# The global that turns Megatron's ranges on, and its module.
SWITCH = "_nvtx_enabled"
SWITCH_MODULE = "megatron.core.utils"


def enabled() -> bool:
    return getattr(sys.modules.get(SWITCH_MODULE), SWITCH, False)


def switch(on: bool) -> None:
    importlib.import_module(SWITCH_MODULE).configure_nvtx_profiling(on)


def _package() -> Any:
    import nvtx

    return nvtx


class _PackageCalls:
    """Calls the `nvtx` package, because the NVTX calls of torch's CPU-only build raise."""

    @staticmethod
    def range_push(name: str) -> None:
        _package().push_range(name)

    @staticmethod
    def range_pop() -> None:
        _package().pop_range()


calls: Any = torch.cuda.nvtx if torch.version.cuda or torch.version.hip else _PackageCalls


class _OpenRanges(threading.local):
    def __init__(self) -> None:
        self.names: list[str] = []
        self.closers: dict[int, Callable[[], None]] = {}  # by depth, for coloured ranges only


thread = _OpenRanges()

# A captured CUDA graph keeps pointers into the names of its ranges, so names must live for ever.
# That is why none of our names has a step number in it.
_pinned: dict[str, str] = {}


def push(name: str, color: str | int | None = None) -> int:
    """Open a range, and return the depth to pass to `close_to`."""
    name = _pinned.setdefault(name, name)
    names = thread.names
    depth = len(names)
    if color is None:
        calls.range_push(name)
    else:
        try:
            _package().push_range(name, color=color)
            thread.closers[depth] = _package().pop_range
        except (TypeError, ValueError):  # most colour names need matplotlib
            calls.range_push(name)
    names.append(name)
    return depth


def close_to(depth: int) -> None:
    names, closers = thread.names, thread.closers
    while len(names) > depth:
        names.pop()
        closers.pop(len(names), calls.range_pop)()


def pop(name: str) -> None:
    """Close the innermost range of that name. There is none if the switch was off at its push."""
    names = thread.names
    if name in names:
        close_to(len(names) - 1 - names[::-1].index(name))
