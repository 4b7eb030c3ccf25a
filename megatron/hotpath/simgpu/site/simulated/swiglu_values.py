"""Compute the results of Megatron's Triton kernels for SwiGLU, which Core 0.21 has."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from simulated import library, values


def _activated(clamp: Any, x: Tensor, weights: Any = None) -> Tensor:
    gate, linear = x.float().chunk(2, -1)
    if clamp:
        gate, linear = gate.clamp(max=clamp), linear.clamp(-clamp, clamp)
    out = F.silu(gate) * linear
    return out if weights is None else out * weights.reshape(*out.shape[:-1], 1)


def _forward(out: Tensor, x: Tensor, weights: Any = None, clamp: Any = None) -> None:
    out.copy_(_activated(clamp, x, weights))


def _backward(
    result: Any,
    gradient: Tensor,
    x: Tensor,
    out_dtype: Any = None,
    weights: Any = None,
    clamp: Any = None,
) -> None:
    targets, inputs = ([result], [x]) if weights is None else (result, [x, weights])
    values.write_gradients(targets, functools.partial(_activated, clamp), inputs, gradient)


def _followed_by(ours: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    def launch(*args: Any, **kwargs: Any) -> Any:
        with values.computed_here():
            result = real(*args, **kwargs)
        values.compute(lambda given, named: ours(*given, **named), [result, *args], kwargs)
        return result

    return launch


def install(module: ModuleType) -> None:
    if library.has_values.value:  # without values, a benchmark may be timing these calls
        for name, ours in (("swiglu_fwd", _forward), ("swiglu_bwd", _backward)):
            for each in (name, f"{name}_mr"):  # the second takes several short rows at once
                setattr(module, each, _followed_by(ours, getattr(module, each)))
