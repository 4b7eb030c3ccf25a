"""NaN and Inf checks inside a CUDA graph of the whole iteration.

A replay runs no Python, and a capture may not read the device. So up to Core 0.20, and in Bridge,
Megatron refuses such a graph unless the checks are off. Core 0.21 keeps a copy for each check, and
copies and reads each again after every replay.

During the capture we copy each checked value within the graph, and note the call. After every
replay, one launch copies them all out, and the calls are made again, to wait for the gate.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job.step.check_queue import Copies, queue_of

_WRAPPER = "megatron.core.full_cuda_graph:FullCudaGraphWrapper"


class _Captured:
    def __init__(self) -> None:
        self._copies = Copies()
        self._calls: list[tuple[Any, int, tuple[Any, ...], dict[str, Any]]] = []

    def note(self, machine: Any, result: Any, args: Any, kwargs: Any) -> None:
        if not isinstance(result, torch.Tensor) or not result.is_cuda:
            raise TypeError("A check inside a CUDA graph can only test a tensor on the GPU")
        self._copies.take(result)
        self._calls.append((machine, len(self._copies.tensors) - 1, args, kwargs))

    def repeat(self) -> None:
        # A rerun replays the graph, and is compared with what this replay gave.
        values = [torch.empty_like(value) for value in self._copies.tensors]
        torch._foreach_copy_(values, self._copies.tensors)
        with queue_of(self._calls[0][0]).given_copies():
            for machine, index, args, kwargs in self._calls:
                machine.validate_result(values[index], *args, **kwargs)


_captured: weakref.WeakKeyDictionary[Any, _Captured] = weakref.WeakKeyDictionary()  # by graph
_may_capture: tuple[dict[str, Any], str] | None = None  # upstream's graphs, and which of them


def _validate(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def validate_result(self: Any, result: Any, *args: Any, **kwargs: Any) -> None:
        # Upstream makes the graph just before it captures. Without one, this is a warm-up.
        if _may_capture is None or (graph := _may_capture[0][_may_capture[1]]) is None:
            return original(self, result, *args, **kwargs)
        _captured.setdefault(graph, _Captured()).note(self, result, args, kwargs)

    return validate_result


def _call(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        global _may_capture
        graphs, stage = self.cuda_graph, "validation" if kwargs.get("forward_only") else "training"
        _may_capture = (graphs, stage) if graphs[stage] is None else None
        try:
            result = original(self, *args, **kwargs)
        finally:
            _may_capture = None
        if graphs[stage] is not None and (checks := _captured.get(graphs[stage])):
            checks.repeat()
        return result

    return __call__


class _OnButFalse:
    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "True"  # Megatron prints its settings as it validates them


@contextlib.contextmanager
def hidden_from_validation(holder: Any, name: str) -> Iterator[None]:
    """For the checks' switch. If validation turns it off, as for fp16, it stays off."""
    hidden = _OnButFalse()
    if getattr(holder, name):
        setattr(holder, name, hidden)
    try:
        yield
    finally:
        if getattr(holder, name) is hidden:
            setattr(holder, name, True)


PATCH = Patch(
    name="graph-checks",
    reason="A CUDA graph of the whole iteration needs the NaN checks off, or waits for each.",
    swaps=(
        Swap(
            "megatron.core.rerun_state_machine:RerunStateMachine.validate_result",
            _validate,
            parameters=("result",),
        ),
        Swap(f"{_WRAPPER}.__call__", _call, needs=("FullCudaGraphWrapper.cuda_graph",)),
    ),
    requires=("deferred-checks",),
)
