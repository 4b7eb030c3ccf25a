"""Lazy scalars: numbers that stay on the GPU until the next gate reads them all in one transfer.

They hold what a step computes only to log it, such as the gradient norm and the loss. Code that
uses one sooner still gets the right value, and waits for the GPU as it would on stock Megatron.
"""

import math
import numbers
import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy
import torch

from megatron.hotpath.job.step import stacks

stacks.declare(__file__, stacks.Role.WAITS)

_unread: list[weakref.ref["LazyScalar"]] = []


def read(tensor: torch.Tensor | None = None) -> list[float]:
    """Return a one-dimensional tensor's values. The same transfer reads every lazy scalar."""
    waiting = [scalar for ref in _unread if (scalar := ref()) is not None]
    _unread.clear()
    parts = [scalar.tensor for scalar in waiting] + ([] if tensor is None else [tensor])
    values: list[float] = (parts[0] if len(parts) == 1 else torch.cat(parts)).tolist()
    for scalar, value in zip(waiting, values, strict=False):
        scalar.value = value
    return values[len(waiting) :]


class LazyScalar:
    """Acts like a float, but is not one. `frames.lazy_or_float` decides who may be given it."""

    __slots__ = ("__weakref__", "tensor", "value")

    def __init__(self, tensor: torch.Tensor) -> None:
        # Always a copy, since the caller may go on to change its tensor in place.
        self.tensor = tensor.detach().reshape(1).to(torch.float64, copy=True)
        self.value: float | None = None
        _unread.append(weakref.ref(self, _forget))

    def __float__(self) -> float:
        if self.value is None:
            read()
        assert self.value is not None
        return self.value

    def __gt__(self, other: Any) -> Any:
        # Megatron compares the norm with a threshold that is infinite unless the user set one.
        return False if isinstance(other, float) and other == math.inf else float(self) > other

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(float, name):
            raise AttributeError(name)
        return getattr(float(self), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> numpy.ndarray:
        return numpy.array(float(self), dtype)

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (float(self),)


def _forget(ref: weakref.ref[LazyScalar]) -> None:
    _unread[:] = [other for other in _unread if other is not ref]


def _as_float(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: function(other, float(self))
    return lambda self, *others: function(float(self), *others)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(LazyScalar, f"__{_name}__", _as_float(getattr(operator, _name)))
    setattr(LazyScalar, f"__r{_name}__", _as_float(getattr(operator, _name), reflected=True))
for _name in ("lt", "le", "eq", "ne", "ge", "neg", "pos", "abs"):
    setattr(LazyScalar, f"__{_name}__", _as_float(getattr(operator, _name)))
for _function in (bool, int, str, repr, format, hash, round, math.trunc):
    setattr(LazyScalar, f"__{_function.__name__}__", _as_float(_function))
numbers.Real.register(LazyScalar)
