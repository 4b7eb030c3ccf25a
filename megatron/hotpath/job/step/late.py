"""Numbers that are still on the device.

A step reads the device once, at the gate before the optimizer. Whatever was computed after the
last gate only to be logged (gradient norm, loss) rides along in that read. Code that uses such a
number sooner gets the right value all the same, at the price of the wait it always had.
"""

import math
import numbers
import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy
import torch

_unread: list[weakref.ref["Late"]] = []


def device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def on_device(value: float, dtype: torch.dtype) -> torch.Tensor:
    """`torch.tensor([value], device=...)` would wait for the device; a fill does not."""
    return torch.full((1,), value, dtype=dtype, device=device())


def read(tensor: torch.Tensor | None = None) -> list[float]:
    """Fetch a one-dimensional tensor, and in the same transfer every `Late` not yet read."""
    waiting = [late for ref in _unread if (late := ref()) is not None]
    _unread.clear()
    parts = [late.tensor for late in waiting] + ([] if tensor is None else [tensor])
    values: list[float] = (parts[0] if len(parts) == 1 else torch.cat(parts)).tolist()
    for late, value in zip(waiting, values, strict=False):
        late.value = value
    return values[len(waiting) :]


class Late:
    """Stands for a float, but is not one. callers.py says who may be given it."""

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


def _forget(ref: weakref.ref[Late]) -> None:
    _unread[:] = [other for other in _unread if other is not ref]


def _as_float(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: function(other, float(self))
    return lambda self, *others: function(float(self), *others)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Late, f"__{_name}__", _as_float(getattr(operator, _name)))
    setattr(Late, f"__r{_name}__", _as_float(getattr(operator, _name), reflected=True))
for _name in ("lt", "le", "eq", "ne", "ge", "neg", "pos", "abs"):
    setattr(Late, f"__{_name}__", _as_float(getattr(operator, _name)))
for _function in (bool, int, str, repr, format, hash, round, math.trunc):
    setattr(Late, f"__{_function.__name__}__", _as_float(_function))
numbers.Real.register(Late)
