"""No read of a loss scale that has not changed. hosts/common/step_tail.py has the rest."""

import functools
from types import ModuleType
from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job.step import callers

_OPTIMIZER = "megatron.core.optimizer.optimizer"


def _loss_scale(original: Function, module: ModuleType) -> Function:
    last: tuple[Any, int, float] = (None, 0, 0.0)

    def item(scale: torch.Tensor) -> float:
        nonlocal last
        if last[0] is not scale or last[1] != scale._version:
            last = (scale, scale._version, scale.item())
        return last[2]

    @functools.wraps(original)
    def get_loss_scale(self: Any) -> torch.Tensor:
        scale = original(self)
        if callers.nearest(beyond=_OPTIMIZER) not in callers.loops:
            return scale
        # The loop calls `.item()` on this itself. We answer on a view, leaving the scale as it is.
        view = scale.detach()
        view.item = functools.partial(item, scale)
        return view

    return get_loss_scale


PATCH = Patch(
    name="step-tail",
    reason="After the optimizer, the loop waits for the GPU to read values that it only logs.",
    swaps=(
        Swap(f"{_OPTIMIZER}:MixedPrecisionOptimizer.get_loss_scale", _loss_scale),
        Swap(f"{_OPTIMIZER}:FP32Optimizer.get_loss_scale", _loss_scale),
    ),
)
