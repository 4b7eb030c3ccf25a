"""Turns on `sys.monitoring` events, on every thread, for the length of a block."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

EVENTS = sys.monitoring.events
_ALL_TOOLS = (3, 4, 5, 2, 1, 0)  # the unassigned ones first

_events_by_tool: dict[int, list[int]] = {}


@contextlib.contextmanager
def calling(
    name: str, callbacks: Mapping[int, Callable[..., Any]], tools: Sequence[int] = _ALL_TOOLS
) -> Iterator[int]:
    """Call each callback on its event, and yield the tool id. Raise LookupError if none is free."""
    free = [tool for tool in tools if sys.monitoring.get_tool(tool) is None]
    if not free:
        raise LookupError("sys.monitoring has no free tool id")
    sys.monitoring.use_tool_id(tool := free[0], name)
    _events_by_tool[tool] = list(callbacks)
    try:
        for event, callback in callbacks.items():
            _hide_from_the_compiler(callback)
            sys.monitoring.register_callback(tool, event, callback)
        sys.monitoring.set_events(tool, sum(callbacks))
        yield tool
    finally:
        _stop(tool)


def _hide_from_the_compiler(callback: Any) -> None:
    """Keep torch from compiling a callback when it is called inside a compiled function."""
    from torch._dynamo import eval_frame, types

    if hasattr(types, "FrameExecStrategy"):
        skip = types.FrameAction.SKIP
        eval_frame.set_code_exec_strategy(callback.__code__, types.FrameExecStrategy(skip, skip))
    else:  # before torch 2.7
        eval_frame.skip_code(callback.__code__)


def _stop(tool: int) -> None:
    if events := _events_by_tool.pop(tool, None):
        sys.monitoring.set_events(tool, 0)
        for event in events:
            sys.monitoring.register_callback(tool, event, None)
        sys.monitoring.free_tool_id(tool)


def _stop_all() -> None:
    for tool in list(_events_by_tool):
        _stop(tool)


os.register_at_fork(after_in_child=_stop_all)  # otherwise a loader's worker would stay slow
