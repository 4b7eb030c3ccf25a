"""Lets our background threads query the GPU without spoiling the capture of a CUDA graph.

Transformer Engine, Core's backward graphs and the optimizer's graph capture in global mode, where a
query of an event from any thread spoils the capture.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch

from megatron.hotpath.engine import Call, Swap

_cuda_lock = threading.Lock()  # held during a query, and while a capture begins
_capturing: set[int] = set()  # the ids of the graphs that are being captured


@contextlib.contextmanager
def _beginning_a_capture(call: Call) -> Iterator[None]:
    with _cuda_lock:
        _capturing.add(id(call.args[0]))
    try:
        yield
    except BaseException:
        _capturing.discard(id(call.args[0]))
        raise


@contextlib.contextmanager
def _ending_a_capture(call: Call) -> Iterator[None]:
    try:
        yield
    finally:
        _capturing.discard(id(call.args[0]))


def outside_graph_capture[T](query: Callable[[], T]) -> T | None:
    """Run `query` with this rank's GPU as the current one. Return None during a graph capture."""
    with _cuda_lock:
        if _capturing:
            return None
        if torch.cuda.is_initialized():
            # A new thread is on GPU 0, where its first call would open a context.
            used = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
            torch.cuda.set_device(next(used, -1))  # -1 does nothing
        return query()


def swaps() -> tuple[Swap, ...]:
    """Return the swaps that a patch must have if it calls `outside_graph_capture`."""
    return (
        Swap("torch.cuda.graphs:CUDAGraph.capture_begin", hook=_beginning_a_capture),
        Swap("torch.cuda.graphs:CUDAGraph.capture_end", hook=_ending_a_capture),
    )
