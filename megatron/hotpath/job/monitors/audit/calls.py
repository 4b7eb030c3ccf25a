"""Watches every call that Python code makes, on every thread, through `sys.monitoring`.

`sys.addaudithook` would miss `stat` and reads, and its hook can never be removed. Replacing
functions would miss aliases, and files that were opened earlier. Monitoring misses neither, and
leaves nothing behind.
"""

import contextlib
import warnings
from collections.abc import Iterator
from threading import get_ident
from time import perf_counter
from types import BuiltinMethodType, CodeType
from typing import Any

import torch

from megatron.hotpath.job.monitors.audit import files
from megatron.hotpath.job.monitors.audit.sites import SiteCounter, Tally
from megatron.hotpath.job.step import monitoring
from megatron.hotpath.job.step.monitoring import EVENTS

_EVENT_WAIT = torch.Event.synchronize

# torch reports a wait for the GPU by a warning, after the wait. Calls from the files that deliver
# that warning are ignored, so that `CallMonitor.latest` still has the call that waited.
ignored_files = {warnings.filterwarnings.__code__.co_filename}


def _waits_for_an_event(function: Any) -> bool:
    """Return whether the function is `torch.Event.synchronize`.

    `torch.Event` is compiled, so its method cannot be wrapped, and torch does not warn of this
    wait.
    """
    if function is _EVENT_WAIT:
        return True
    bound = type(function) is BuiltinMethodType and function.__name__ == "synchronize"
    return bound and isinstance(function.__self__, torch.Event)


class CallMonitor:
    def __init__(self, counter: SiteCounter) -> None:
        self._counter = counter
        # For each thread, the call being timed: its function, its tally and its start.
        self._timing: dict[int, tuple[Any, Tally, float]] = {}
        # For each thread: when it last began or ended a call, and the function if that has not
        # returned.
        self.latest: dict[int, tuple[float, Any]] = {}

    def begin(self, code: CodeType, offset: int, function: Any, first_argument: Any) -> None:
        if code.co_filename in ignored_files:
            return
        thread = get_ident()
        found = files.call_on(function, first_argument)
        if found and (path := files.path_of(found.target)) is not None:
            tally = self._counter.count_call("file_io", found.name, path)
            self._timing[thread] = function, tally, perf_counter()
        elif _waits_for_an_event(function) and not self._counter.is_waiting():
            tally = self._counter.count_call("host_sync", "Event.synchronize")
            self._timing[thread] = function, tally, perf_counter()
        self.latest[thread] = perf_counter(), function

    def end(self, code: CodeType, offset: int, function: Any, first_argument: Any) -> None:
        if code.co_filename in ignored_files:
            return
        now, thread = perf_counter(), get_ident()
        self.latest[thread] = now, None
        if (call := self._timing.get(thread)) is not None and call[0] is function:
            del self._timing[thread]
            call[1].seconds += now - call[2]


@contextlib.contextmanager
def watching(counter: SiteCounter) -> Iterator[CallMonitor]:
    calls = CallMonitor(counter)
    callbacks = {EVENTS.CALL: calls.begin, EVENTS.C_RETURN: calls.end, EVENTS.C_RAISE: calls.end}
    with monitoring.calling("hotpath audit", callbacks):
        yield calls
