"""Removes the wait from `torch.tensor([0], device="cuda")`, which copies from the host."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.job.step import stacks

stacks.declare(__file__, stacks.Role.HIDDEN)


class FillingScalars(TorchFunctionMode):
    """Makes such a tensor with a fill instead, on this thread and for the length of a block."""

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.tensor and kwargs.get("device") == "cuda" and kwargs.get("dtype"):
            match args:
                case ([int() | float() as number],) if number == 0:
                    return torch.full((1,), number, **kwargs)
        return func(*args, **kwargs)
