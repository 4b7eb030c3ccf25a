"""Keeps the NaN and Inf checks working inside a CUDA graph of the whole iteration.

A replay runs no Python, and a capture may not read the device. So up to Core 0.20, and in Bridge,
Megatron refuses such a graph unless the checks are off. Core 0.21 keeps a copy for each check, and
copies and reads each again after every replay.

During the capture we copy each checked value within the graph, and save the call. After every
replay, one launch copies all the values out, and we repeat the calls, which then wait for the gate.
"""

import contextlib
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from megatron.hotpath.engine import ITSELF, Call, Patch, Swap
from megatron.hotpath.job.loops import BRIDGE, MEGATRON_LM
from megatron.hotpath.job.step import frames
from megatron.hotpath.job.step.check_queue import Copies, queue_of

_MACHINE = "megatron.core.rerun_state_machine:RerunStateMachine"
_SWITCH = "check_for_nan_in_loss_and_grad"


class _CapturedChecks:
    def __init__(self) -> None:
        self._copies = Copies()
        self._calls: list[tuple[Any, int, tuple[Any, ...], dict[str, Any]]] = []

    def add(self, machine: Any, result: Any, args: Any, kwargs: Any) -> None:
        if not isinstance(result, torch.Tensor) or not result.is_cuda:
            raise TypeError("A check inside a CUDA graph can only test a tensor on the GPU")
        self._copies.take(result)
        self._calls.append((machine, len(self._copies.tensors) - 1, args, kwargs))

    def repeat(self) -> None:
        # Copy the values, because a rerun replays the graph and is compared with this replay.
        values = [torch.empty_like(value) for value in self._copies.tensors]
        torch._foreach_copy_(values, self._copies.tensors)
        with queue_of(self._calls[0][0]).given_copies():
            for machine, index, args, kwargs in self._calls:
                machine.validate_result(values[index], *args, **kwargs)


_by_graph: weakref.WeakKeyDictionary[Any, _CapturedChecks] = weakref.WeakKeyDictionary()
# During a call that may capture: upstream's graphs by stage, and the stage.
may_capture: tuple[dict[str, Any], str] | None = None


def capturing() -> _CapturedChecks | None:
    """Return the checks of the graph that is being captured, or None during its warm-up."""
    # Upstream makes the graph just before it captures.
    if may_capture is None or (graph := may_capture[0][may_capture[1]]) is None:
        return None
    return _by_graph.setdefault(graph, _CapturedChecks())


@contextlib.contextmanager
def _capture_or_replay(call: Call) -> Iterator[None]:
    global may_capture
    graphs = call.args[0].cuda_graph
    stage = "validation" if call.kwargs.get("forward_only") else "training"
    may_capture = (graphs, stage) if graphs[stage] is None else None
    try:
        yield
    finally:
        may_capture = None
    if graphs[stage] is not None and (checks := _by_graph.get(graphs[stage])):
        checks.repeat()


class _OnButFalse:
    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "True"  # Megatron prints its settings as it validates them


@contextlib.contextmanager
def _hidden_from_validation(config: Any, name: str) -> Iterator[None]:
    """Make the checks' switch look off. If validation turns it off, as for fp16, it stays off."""
    hidden = _OnButFalse()
    if getattr(config, name):
        setattr(config, name, hidden)
    try:
        yield
    finally:
        if getattr(config, name) is hidden:
            setattr(config, name, True)


def _allow_in_megatron_lm(args: Any, call: Call) -> AbstractContextManager[None] | None:
    if not frames.mentions(call.function, _SWITCH):  # Core 0.21 allows the checks in a graph
        return None
    graphs = args.cuda_graph_impl != "none" or getattr(args, "enable_cuda_graph", False)
    if not graphs or args.use_megatron_fsdp:  # Megatron FSDP reads its gradients itself
        return None
    return _hidden_from_validation(args, _SWITCH)


def _allow_in_bridge(call: Call) -> AbstractContextManager[None]:
    return _hidden_from_validation(call.args[0].rerun_state_machine, "check_for_nan_in_loss")


PATCH = Patch(
    name="graph-checks",
    reason="A CUDA graph of the whole iteration needs the NaN checks off, or waits for each.",
    swaps=(
        Swap(
            "megatron.core.full_cuda_graph:FullCudaGraphWrapper.__call__",
            hook=_capture_or_replay,
            needs=("FullCudaGraphWrapper.cuda_graph",),
            stands_for=(
                ITSELF,
                f"{_MACHINE}.validate_result",  # deferred_checks.py hands its calls to `capturing`
                f"{_MACHINE}.capture_deferred_validations",
                f"{_MACHINE}.run_deferred_validations",
            ),
        ),
        MEGATRON_LM.around_validation(_allow_in_megatron_lm),
        Swap(
            "megatron.bridge.training.config:ConfigContainer.validate",
            hook=_allow_in_bridge,
            loop=BRIDGE.module,
        ),
    ),
    requires=("deferred-checks",),
    fixed_once_training=True,
)
