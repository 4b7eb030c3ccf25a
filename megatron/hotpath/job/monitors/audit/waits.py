"""Finds host waits: explicit ones such as `synchronize`, and those that torch makes on a GPU.

A host wait is a moment at which Python stops until the GPU has caught up.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from threading import get_ident
from time import perf_counter
from typing import Any
from unittest import mock

import torch

from megatron.hotpath.job.monitors.audit.calls import CallMonitor, ignored_files
from megatron.hotpath.job.monitors.audit.sites import SiteCounter

_WARNING = "called a synchronizing CUDA operation"
_COMPILED = (type(len), type(str.join), type)

ignored_files.add(__file__)


def _counted(counter: SiteCounter, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def counted(*args: Any, **kwargs: Any) -> Any:
        with counter.wait(name):
            return original(*args, **kwargs)

    return counted


@contextlib.contextmanager
def explicit(counter: SiteCounter) -> Iterator[None]:
    """Count the calls of `synchronize` and `barrier` in the block."""
    with contextlib.ExitStack() as undo:
        for owner, attribute, name in (
            (torch.cuda, "synchronize", "synchronize"),
            (torch._C, "_cuda_synchronize", "synchronize"),  # for `from torch.cuda import ...`
            (torch._C, "_accelerator_synchronizeDevice", "synchronize"),
            (torch.cuda.Stream, "synchronize", "Stream.synchronize"),
            (torch.cuda.Event, "synchronize", "Event.synchronize"),
            (torch.distributed, "barrier", "barrier"),
        ):
            if original := getattr(owner, attribute, None):
                counted = _counted(counter, name, original)
                undo.enter_context(mock.patch.object(owner, attribute, counted))
        yield


@contextlib.contextmanager
def on_a_gpu(counter: SiteCounter, calls: CallMonitor) -> Iterator[None]:
    """Count the waits that torch's sync debug mode warns of in the block.

    The warning comes on the waiting thread as the operation ends, so the wait has lasted since that
    thread's latest call began.
    """
    show_others = warnings.showwarning

    def show(message: Any, *args: Any, **kwargs: Any) -> None:
        if _WARNING not in str(message):
            show_others(message, *args, **kwargs)
            return
        now = perf_counter()
        began, function = calls.latest.get(get_ident(), (now, None))
        if not counter.is_waiting():
            # If no compiled function is running, syntax made the call, as in `if tensor:` or
            # `tensor[mask]`.
            name = function.__name__ if type(function) in _COMPILED else "implicit read"
            # A compiled backward function's warnings are held until the whole pass is over.
            held = name == "run_backward"
            tally = counter.count_call("host_sync", "backward kernel" if held else name)
            tally.seconds += 0.0 if held else now - began
        calls.latest[get_ident()] = perf_counter(), function  # one operation may wait twice

    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Synchronization debug mode")
        warnings.filterwarnings("always", message=f".*{_WARNING}")
        warnings.showwarning = show
        torch.cuda.set_sync_debug_mode(before or "warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
