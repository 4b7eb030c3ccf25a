"""Watches every call that Python code makes, on every thread, through `sys.monitoring`.

An audit hook would miss `stat` and reads, and could never be removed. Replacing functions would
miss the aliases and open files from before. Monitoring misses neither, and leaves nothing behind.
"""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from threading import get_ident
from time import perf_counter
from types import BuiltinMethodType, CodeType
from typing import Any

import torch

from megatron.hotpath.job.recording.audit import files
from megatron.hotpath.job.recording.audit.ledger import Ledger, Tally

_EVENTS = sys.monitoring.events
_NAME = "hotpath audit"
_TOOL_IDS = (3, 4, 5, 2, 1, 0)  # the unassigned ones first
_EVENT_WAIT = torch.Event.synchronize

# A wait on a GPU is reported by a warning, after the fact, and these are on its way.
_AFTER_THE_FACT = {
    warnings.filterwarnings.__code__.co_filename,
    str(Path(__file__).with_name("waits.py")),
}


def _waits_for_an_event(function: Any) -> bool:
    """`torch.Event` is compiled, so its method cannot be wrapped, and torch does not warn of it."""
    if function is _EVENT_WAIT:
        return True
    bound = type(function) is BuiltinMethodType and function.__name__ == "synchronize"
    return bound and isinstance(function.__self__, torch.Event)


class Calls:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._open: dict[int, tuple[Any, Tally, float]] = {}  # by thread
        # By thread: when it last began or ended a call, and the function if it has not returned.
        self.latest: dict[int, tuple[float, Any]] = {}

    def begin(self, code: CodeType, offset: int, function: Any, first_argument: Any) -> None:
        if code.co_filename in _AFTER_THE_FACT:
            return
        thread = get_ident()
        found = files.call_on(function, first_argument)
        if found and (path := files.path_of(found[1])) is not None:
            tally = self._ledger.note("file_io", found[0], path)
            self._open[thread] = function, tally, perf_counter()
        elif _waits_for_an_event(function) and not self._ledger.is_waiting():
            tally = self._ledger.note("host_sync", "Event.synchronize")
            self._open[thread] = function, tally, perf_counter()
        self.latest[thread] = perf_counter(), function

    def end(self, code: CodeType, offset: int, function: Any, first_argument: Any) -> None:
        if code.co_filename in _AFTER_THE_FACT:
            return
        now, thread = perf_counter(), get_ident()
        self.latest[thread] = now, None
        if (call := self._open.get(thread)) is not None and call[0] is function:
            del self._open[thread]
            call[1].seconds += now - call[2]


def _hide_from_the_compiler(*functions: Any) -> None:
    """Inside a compiled function, torch would otherwise try to compile our callbacks too."""
    from torch._dynamo import eval_frame, types

    skip = types.FrameAction.SKIP if hasattr(types, "FrameExecStrategy") else None
    for function in functions:
        if skip is None:  # before torch 2.7
            eval_frame.skip_code(function.__code__)
        else:
            eval_frame.set_code_exec_strategy(
                function.__code__, types.FrameExecStrategy(skip, skip)
            )


def _stop() -> None:
    for tool in _TOOL_IDS:
        if sys.monitoring.get_tool(tool) == _NAME:
            sys.monitoring.set_events(tool, 0)
            for event in (_EVENTS.CALL, _EVENTS.C_RETURN, _EVENTS.C_RAISE):
                sys.monitoring.register_callback(tool, event, None)
            sys.monitoring.free_tool_id(tool)


os.register_at_fork(after_in_child=_stop)  # a loader's worker would stay slow for life


@contextlib.contextmanager
def watching(ledger: Ledger) -> Iterator[Calls]:
    tool = next(tool for tool in _TOOL_IDS if sys.monitoring.get_tool(tool) is None)
    calls = Calls(ledger)
    _hide_from_the_compiler(Calls.begin, Calls.end)
    sys.monitoring.use_tool_id(tool, _NAME)
    try:
        sys.monitoring.register_callback(tool, _EVENTS.CALL, calls.begin)
        sys.monitoring.register_callback(tool, _EVENTS.C_RETURN, calls.end)
        sys.monitoring.register_callback(tool, _EVENTS.C_RAISE, calls.end)
        sys.monitoring.set_events(tool, _EVENTS.CALL)
        yield calls
    finally:
        _stop()
