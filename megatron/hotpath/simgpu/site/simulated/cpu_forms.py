"""CPU versions of the CUDA operations for which torch has none, or none for the same types."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def floats(items: Any) -> list[Any]:
    return [item.float() if isinstance(item, torch.Tensor) else item for item in items]


def _in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*floats(args))


def _softmax(x: Tensor, dim: int, widen: bool) -> Tensor:
    return aten._softmax(x.float() if widen else x, dim, False)


def rms_norm(x: Tensor, shape: Any, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
    scale = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * scale * weight, scale


def rms_norm_backward(
    grad: Tensor, x: Tensor, shape: Any, scale: Any, weight: Tensor, wanted: Any = None
) -> tuple[Tensor, ...]:
    unit, inner = x * scale, grad * weight
    dx = (inner - unit * (inner * unit).mean(-1, keepdim=True)) * scale
    return dx, (grad * unit).flatten(0, -2).sum(0)


FORMS = {
    aten._softmax.default: _softmax,
    aten.native_layer_norm.default: _in_float32(aten.native_layer_norm),
    aten.native_layer_norm_backward.default: _in_float32(aten.native_layer_norm_backward),
}
if hasattr(aten, "_fused_rms_norm_backward"):  # from torch 2.9
    FORMS[aten._fused_rms_norm.default] = _in_float32(rms_norm)
    FORMS[aten._fused_rms_norm_backward.default] = _in_float32(rms_norm_backward)
