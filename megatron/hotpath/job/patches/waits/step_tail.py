"""Removes the waits between the optimizer and the next step.

After the update, upstream reduces three numbers over the model-parallel group (whether the update
happened, the gradient norm, the learning rate). Each is copied to the device and read back, even
when the group is one rank.

A group of one needs no collective. A larger one makes upstream's collectives, and reads the two
logged numbers at the next gate. Results keep upstream's float32 rounding, and -1 still means None.
Whether the update happened is read at once, unless all ranks ruled out a skip at the gate.

The loop also reads the loss scale in every step. We read it only when it has changed.
"""

import contextlib
import functools
import importlib
import math
import struct
from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import ITSELF, Patch, Swap
from megatron.hotpath.job.loops import Loop, for_each_loop
from megatron.hotpath.job.patches.waits import samples_seen
from megatron.hotpath.job.step import frames, gate, lazy, updates
from megatron.hotpath.job.step.device import device_scalar, training_device

_OPTIMIZER = "megatron.core.optimizer.optimizer"


def _float32(number: float) -> float:
    try:
        return struct.unpack("f", struct.pack("f", number))[0]
    except OverflowError:
        return math.copysign(math.inf, number)


def _reduce_max(stat: Any, group: Any) -> Any:
    alone = torch.distributed.get_world_size(group) == 1
    stat = stat.tensor if isinstance(stat, lazy.LazyScalar) else -1.0 if stat is None else stat
    if isinstance(stat, torch.Tensor):  # a norm, so never -1
        value, never_none = stat.detach().to(training_device(), torch.float32, copy=True), True
    elif alone:
        result = _float32(stat)
        return None if result == -1 else result
    else:
        value, never_none = device_scalar(_float32(stat), torch.float32), stat >= 0
    if not alone:
        torch.distributed.all_reduce(value, torch.distributed.ReduceOp.MAX, group)
    if never_none:
        return frames.lazy_or_float(value)
    result = float(lazy.LazyScalar(value))
    return None if result == -1 else result


def _logical_and(updated: bool, group: Any) -> bool:
    if torch.distributed.get_world_size(group) == 1:
        return updated is True
    vote = device_scalar(updated is True, torch.int32)
    torch.distributed.all_reduce(vote, torch.distributed.ReduceOp.MIN, group)
    return updated is True and (gate.Risk.SKIPPED_UPDATE in gate.ruled_out or bool(vote.item()))


def _training(loop: Loop) -> contextlib.AbstractContextManager[None]:
    return gate.testing_for(
        gate.Risk.SKIPPED_UPDATE,
        lambda: frames.in_user_code() or updates.may_be_skipped(loop.optimizer()),
    )


def _reduction(loop: Loop, role: str, first_parameter: str, ours: Function) -> Swap:
    """Return a swap that gives `ours` to the loop's unedited code, and upstream's to all else.

    Both make the same collective, so ranks that choose differently still match.
    """
    expected = (loop.functions.train_step, loop.functions.log)

    def replace(original: Function) -> Function:
        def across_group(*args: Any, **kwargs: Any) -> Any:
            caller = frames.nearest_caller()
            if not (args and loop.running and caller.is_known and caller.name in expected):
                return original(*args, **kwargs)
            group = next(iter((*args[1:], *kwargs.values())), None)  # the loops name it differently
            if group is None:
                state = importlib.import_module("megatron.core.parallel_state")
                group = state.get_model_parallel_group()
            return ours(args[0], group)

        return across_group

    return loop.swap(role, replace, parameters=(first_parameter,), stands_for=(ITSELF,))


def _loss_scale(original: Function) -> Function:
    last: tuple[Any, int, float] = (None, 0, 0.0)  # the tensor, its version and its value

    def item(scale: torch.Tensor) -> float:
        nonlocal last
        if last[0] is not scale or last[1] != scale._version:
            last = (scale, scale._version, scale.item())
        return last[2]

    def get_loss_scale(self: Any) -> torch.Tensor:
        scale = original(self)
        caller = frames.nearest_caller(outside=_OPTIMIZER)
        if not (caller.is_known and caller.name in frames.train_functions) or scale.is_inference():
            return scale
        # The loop calls `.item()` itself, so we return a view whose `item` is ours.
        view = scale.detach()
        view.item = functools.partial(item, scale)
        return view

    return get_loss_scale


def _loop_swaps(loop: Loop) -> tuple[Swap, ...]:
    named = loop.functions
    trusted = filter(None, (named.train, named.train_step, named.log, *updates.FUNCTIONS))
    return (
        _reduction(loop, "reduce_for_log", "stat", _reduce_max),
        _reduction(loop, "agree_on_update", "input", _logical_and),
        loop.while_training(_training, trusts=tuple(trusted)),
    )


_samples = samples_seen.Cache(pipelined=False)

PATCH = Patch(
    name="step-tail",
    reason="After the optimizer, the loop waits for the GPU to read values that it only logs.",
    swaps=(
        Swap(f"{_OPTIMIZER}:MixedPrecisionOptimizer.get_loss_scale", _loss_scale),
        Swap(f"{_OPTIMIZER}:FP32Optimizer.get_loss_scale", _loss_scale),
        _samples.swap(),
        *for_each_loop(_loop_swaps),
    ),
    fixed_once_training=True,
    on_install=_samples.clear,
)
