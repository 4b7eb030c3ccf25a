"""Makes tensors on the CPU when Megatron asks for them on `cuda`."""

from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.patches.cpu import generators
from megatron.hotpath.job.patches.cpu.device import stand_in
from megatron.hotpath.job.step import frames

_FACTORIES = ("tensor", "as_tensor", "arange", "linspace", "eye", "empty", "zeros", "ones", "full")
_LIKE = ("empty_like", "zeros_like", "ones_like", "full_like")
_RANDOM = ("rand", "randn", "randint", "randperm")


def _is_cuda(device: Any) -> bool:
    if isinstance(device, str):
        return device.startswith("cuda")
    return device.type == "cuda" if isinstance(device, torch.device) else type(device) is int


def _factory(original: Function) -> Function:
    random = original.__name__ in _RANDOM

    def on_cpu(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("pin_memory", None)
        if not _is_cuda(kwargs.get("device")):
            return original(*args, **kwargs)
        kwargs["device"] = "cpu"
        if random:
            with generators.drawing_from(generators.DEVICE):
                return original(*args, **kwargs)
        return original(*args, **kwargs)

    return on_cpu


def _to(original: Function) -> Function:
    def to(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if args and _is_cuda(args[0]):
            args = ("cpu", *args[1:])
        elif _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return original(self, *args, **kwargs)

    return to


def _type(original: Function) -> Function:
    def type_(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        # Megatron's optimizers compare this string with "torch.cuda.FloatTensor" and the like.
        if isinstance(result, str) and frames.direct_caller().startswith("megatron."):
            return result.replace("torch.", "torch.cuda.")
        return result

    return type_


def _fetch(tensor: Any, as_numpy: bool = False, **kwargs: Any) -> Any:
    """Convert MoE's split sizes, which upstream does only for a tensor that `is_cuda`."""
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


SWAPS = (
    Swap(
        "megatron.core.transformer.moe.moe_utils:maybe_move_tensor_to_cpu",
        lambda original: _fetch,
        optional=True,
    ),
    *(Swap(f"torch:{name}", _factory, aliases=False) for name in (*_FACTORIES, *_LIKE, *_RANDOM)),
    Swap("torch:Tensor.to", _to),
    Swap("torch:Tensor.type", _type),
    stand_in("torch:Tensor.cuda", lambda self, *args, **kwargs: self),
    stand_in("torch:Tensor.pin_memory", lambda self, *args, **kwargs: self),
    stand_in("torch:Tensor.record_stream", lambda self, stream: None),
)
