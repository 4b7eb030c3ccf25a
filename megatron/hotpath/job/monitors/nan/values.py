"""Tests tensors for NaN and Inf, with no copy of them. Each test waits for the GPU."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

NAN, INF, MINUS_INF = "NaN", "Inf", "-Inf"

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_DEEPEST = 3


def tensors_in(value: Any, depth: int = _DEEPEST) -> Iterator[torch.Tensor]:
    """Yield the tensors among a call's arguments or results."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, list | tuple | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each, depth - 1)


def extremes(tensor: Any) -> tuple[float, float]:
    """Return the least and the greatest element, which are NaN if any element is.

    Return zeros for what cannot be read safely: a quantised or sharded tensor, or one whose memory
    Megatron has freed.
    """
    if (
        type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        or tensor.dtype not in _FLOATS
        or tensor.layout is not torch.strided
        or tensor.is_meta
        or not tensor.numel()
        or not tensor.untyped_storage().nbytes()
    ):
        return 0, 0
    tensor = tensor.detach()
    least, greatest = torch.stack([tensor.amin(), tensor.amax()]).tolist()
    return least, greatest


def fault_of(least: float, greatest: float) -> str:
    """Return NAN, INF or MINUS_INF, whichever comes first, or "" for finite extremes."""
    if math.isnan(least) or math.isnan(greatest):
        return NAN
    return INF if greatest == math.inf else MINUS_INF if least == -math.inf else ""


def fault_in(tensor: Any) -> str:
    return fault_of(*extremes(tensor))
