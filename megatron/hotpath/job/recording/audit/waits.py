"""Host waits: those that a program asks for, and those that torch makes for it on a GPU."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from threading import get_ident
from time import perf_counter
from typing import Any
from unittest import mock

import torch

from megatron.hotpath.job.recording.audit.calls import Calls
from megatron.hotpath.job.recording.audit.ledger import Ledger

_WARNING = "called a synchronizing CUDA operation"
_COMPILED = (type(len), type(str.join), type)


def _counted(ledger: Ledger, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def counted(*args: Any, **kwargs: Any) -> Any:
        with ledger.wait(name):
            return original(*args, **kwargs)

    return counted


@contextlib.contextmanager
def explicit(ledger: Ledger) -> Iterator[None]:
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
                counted = _counted(ledger, name, original)
                undo.enter_context(mock.patch.object(owner, attribute, counted))
        yield


@contextlib.contextmanager
def on_a_gpu(ledger: Ledger, calls: Calls) -> Iterator[None]:
    """torch can warn of each wait it makes. The warning comes as the operation ends, on its
    thread, so the wait has lasted since that thread's last call began."""
    show_others = warnings.showwarning

    def show(message: Any, *args: Any, **kwargs: Any) -> None:
        if _WARNING not in str(message):
            show_others(message, *args, **kwargs)
            return
        now = perf_counter()
        began, function = calls.latest.get(get_ident(), (now, None))
        if not ledger.is_waiting():
            # Otherwise syntax made the call, as in `if tensor:` or `tensor[mask]`.
            name = function.__name__ if type(function) in _COMPILED else "implicit read"
            # A compiled backward function's warnings are held until the whole pass is over.
            held = name == "run_backward"
            tally = ledger.note("host_sync", "backward kernel" if held else name)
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
