"""The watchdog's hooks on torch, which track gloo's transfers and CUDA graph captures.

torch's flight recorder leaves out gloo's sends and receives, so we note them here.

The watchdog's threads must make no CUDA call while a graph is being captured. Transformer Engine,
Core's backward graphs and the optimizer's graph capture in global mode, where a query of an event
from any thread spoils the capture.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function, with_code_name
from megatron.hotpath.engine import Call, Swap

MAX_TRANSFERS = 2000  # as many as the flight recorder keeps

# For each of gloo's transfers: its time in ns, its group's name and description, and its label.
transfers: deque[tuple[int, tuple[str, str], str]] = deque(maxlen=MAX_TRANSFERS)
transfer_works: deque[Any] = deque(maxlen=8)  # the `Work` of each of the latest transfers

_cuda_lock = threading.Lock()  # held during a query, and while a capture begins
_capturing: set[int] = set()  # the ids of the graphs that are being captured


def _note_transfer(group: Any, name: str, peer: int, work: Any) -> None:
    label = f"gloo:{name} {group.rank()}{'->' if name == 'send' else '<-'}{peer}"
    transfers.append((time.time_ns(), (group.group_name, group.group_desc), label))
    transfer_works.append(work)


def _noting_transfers(name: str) -> Swap:
    def replace(original: Function) -> Function:
        def transfer(self: Any, *args: Any, **kwargs: Any) -> Any:
            work = original(self, *args, **kwargs)
            if len(args) > 1 and work is not None and not args[0][0].is_cuda:
                _note_transfer(self, name, args[1], work)
            return work

        return with_code_name(transfer, name)

    return Swap(f"torch.distributed:ProcessGroup.{name}", replace, provides=f"gloo's {name}")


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


SWAPS = (
    _noting_transfers("send"),
    _noting_transfers("recv"),
    Swap("torch.cuda.graphs:CUDAGraph.capture_begin", hook=_beginning_a_capture),
    Swap("torch.cuda.graphs:CUDAGraph.capture_end", hook=_ending_a_capture),
)
