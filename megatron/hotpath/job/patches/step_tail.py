"""No wait between the optimizer and the next step.

After the update, upstream reduces three numbers over the model-parallel group (whether the update
happened, the gradient norm, the learning rate). Each is copied to the device and read back, even
when the group is one rank. Then it reads the loss scale, which is a constant unless it is fp16.

One rank needs no collective. Several get upstream's collectives, and the answers are read at the
next gate. Results keep upstream's float32 rounding, and -1 still means None.

With --exit-signal-handler, upstream also reads one flag for each rank of the job. That must not
be late, but one read fetches them all.
"""

import functools
import math
import struct
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job.step import late
from megatron.hotpath.job.step.check_queue import ranks_where

type Function = Callable[..., Any]

_TRAINING = "megatron.training.training"
_OPTIMIZER = "megatron.core.optimizer.optimizer"


def _group(module: ModuleType, group: Any) -> Any:
    return module.mpu.get_model_parallel_group() if group is None else group


def _float32(number: float) -> float:
    try:
        return struct.unpack("f", struct.pack("f", number))[0]
    except OverflowError:
        return math.copysign(math.inf, number)


def _reduce_max(original: Function, module: ModuleType) -> Function:
    def reduce_max_stat_across_model_parallel_group(stat: Any, group: Any = None) -> Any:
        group = _group(module, group)
        alone = torch.distributed.get_world_size(group) == 1
        stat = stat.tensor if isinstance(stat, late.Late) else -1.0 if stat is None else stat
        result: Any
        if isinstance(stat, torch.Tensor):  # a norm, so never -1
            value, never_none = stat.detach().to(late.device(), torch.float32, copy=True), True
        elif alone:
            result = _float32(stat)
            return None if result == -1 else result
        else:
            value, never_none = late.on_device(_float32(stat), torch.float32), stat >= 0
        if not alone:
            torch.distributed.all_reduce(value, torch.distributed.ReduceOp.MAX, group)
        result = late.Late(value)
        if never_none and not module.get_wandb_writer():  # W&B takes real numbers only
            return result
        return None if result == -1 else float(result)

    return reduce_max_stat_across_model_parallel_group


def _logical_and(original: Function, module: ModuleType) -> Function:
    dissent: list[late.Late] = []  # whether any rank skipped the last update

    def logical_and_across_model_parallel_group(input: bool, group: Any = None) -> bool:
        group = _group(module, group)
        if torch.distributed.get_world_size(group) == 1:
            return input is True
        if dissent and dissent.pop():
            raise RuntimeError(
                "Another model-parallel rank skipped the last update while this one made it. "
                "An optimizer that does that needs --hotpath-disable step-tail."
            )
        vote = late.on_device(input is True, torch.int32)
        torch.distributed.all_reduce(vote, torch.distributed.ReduceOp.MIN, group)
        if input is not True:
            return False
        # Megatron's optimizers skip an update only for an overflow under loss scaling or a norm
        # over a threshold. Otherwise the vote is unanimous, which the next step confirms.
        args = module.get_args()
        threshold = getattr(args, "grad_norm_skip_threshold", math.inf)
        if args.fp16 or args.loss_scale or threshold != math.inf:
            return bool(vote.item())
        dissent.append(late.Late(vote == 0))
        return True

    return logical_and_across_model_parallel_group


def _loss_scale(original: Function, module: ModuleType) -> Function:
    last: tuple[Any, int, float] = (None, 0, 0.0)

    def item(scale: torch.Tensor) -> float:
        nonlocal last
        if last[0] is not scale or last[1] != scale._version:
            last = (scale, scale._version, scale.item())
        return last[2]

    @functools.wraps(original)
    def get_loss_scale(self: Any) -> torch.Tensor:
        # The loop calls `.item()` on this itself. We answer on a view, leaving the scale as it is.
        scale = original(self)
        view = scale.detach()
        view.item = functools.partial(item, scale)
        return view

    return get_loss_scale


def _signals(original: Function, module: ModuleType) -> Function:
    def signals_received(self: Any) -> list[int]:
        if not torch.distributed.is_initialized():
            return original(self)
        signalled = set(ranks_where(self._signal_received))
        return [int(rank in signalled) for rank in range(torch.distributed.get_world_size())]

    return signals_received


PATCH = Patch(
    name="step-tail",
    reason="After the optimizer, the loop waits for the GPU to read values that it only logs.",
    swaps=(
        # The loop's own names for them: other callers keep getting floats.
        Swap(
            f"{_TRAINING}:reduce_max_stat_across_model_parallel_group",
            _reduce_max,
            needs=("mpu", "get_wandb_writer"),
            parameters=("stat",),
            aliases=False,
        ),
        Swap(
            f"{_TRAINING}:logical_and_across_model_parallel_group",
            _logical_and,
            needs=("mpu", "get_args"),
            parameters=("input",),
            aliases=False,
        ),
        Swap(f"{_OPTIMIZER}:MixedPrecisionOptimizer.get_loss_scale", _loss_scale),
        Swap(f"{_OPTIMIZER}:FP32Optimizer.get_loss_scale", _loss_scale),
        Swap(
            "megatron.training.dist_signal_handler:DistributedSignalHandler.signals_received",
            _signals,
            optional=True,
        ),
    ),
)
