"""Lazy scalars: numbers that stay on the GPU until the next gate reads them all in one transfer.

They hold what a step computes only to log it, such as the gradient norm and the loss. Code that
uses one sooner still gets the right value, and waits for the GPU as it would on stock Megatron.
"""

import contextlib
import math
import numbers
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from megatron.hotpath.job.step import stacks

stacks.declare(__file__, stacks.Role.WAITS)

_unread: list[weakref.ref["LazyScalar"]] = []
_before_read: list[Callable[[], None]] = []


def read(tensor: torch.Tensor | None = None) -> list[float]:
    """Return a one-dimensional tensor's values. The same transfer reads every lazy scalar."""
    while _before_read:
        _before_read.pop()()
    waiting = [scalar for ref in _unread if (scalar := ref()) is not None]
    _unread.clear()
    parts = [scalar.tensor for scalar in waiting] + ([] if tensor is None else [tensor])
    if not parts:
        return []
    values: list[float] = (parts[0] if len(parts) == 1 else torch.cat(parts)).tolist()
    for scalar, value in zip(waiting, values, strict=False):
        scalar.value = value
    return values[len(waiting) :]


@contextlib.contextmanager
def before_the_next_read(prepare: Callable[[], None]) -> Iterator[None]:
    """Call `prepare` before the block's first read, so that it can add lazy scalars to it."""
    _before_read.append(prepare)
    try:
        yield
    finally:
        if prepare in _before_read:
            _before_read.remove(prepare)


class LazyScalar:
    """Acts like a float, but is not one. `frames.lazy_or_float` decides who may be given it."""

    __slots__ = ("__weakref__", "_finish", "tensor", "value")

    def __init__(
        self, tensor: torch.Tensor, finish: Callable[[float], Any] = float, copy: bool = True
    ) -> None:
        """Stand for `finish` of the tensor's value. The copy guards against a change in place."""
        self.tensor = tensor.detach().reshape(1).to(torch.float64, copy=True) if copy else tensor
        self.value: float | None = None
        self._finish = finish
        _unread.append(weakref.ref(self, _forget))

    def get(self) -> Any:
        """Return the real number, and wait for the GPU if it has not been read yet."""
        if self.value is None:
            read()
        assert self.value is not None
        return self._finish(self.value)

    def then(self, function: Callable[[Any], Any]) -> Any:
        """Return `function` of this number, which is lazy for as long as this one is."""
        if self.value is not None:
            return function(self.get())
        finish = self._finish
        return LazyScalar(self.tensor, lambda value: function(finish(value)), copy=False)

    def __float__(self) -> float:
        return float(self.get())

    def __gt__(self, other: Any) -> Any:
        # Megatron compares the norm with a threshold that is infinite unless the user set one.
        return False if isinstance(other, float) and other == math.inf else self.get() > other

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(float, name):
            raise AttributeError(name)
        return getattr(self.get(), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> numpy.ndarray:
        return numpy.array(self.get(), dtype)

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        number = self.get()
        return type(number), (number,)


def each_of(vector: torch.Tensor) -> list[LazyScalar]:
    """Return a lazy scalar for each element, at the cost of one copy."""
    parts = vector.detach().to(torch.float64, copy=True).split(1)
    return [LazyScalar(part, copy=False) for part in parts]


def _forget(ref: weakref.ref[LazyScalar]) -> None:
    _unread[:] = [other for other in _unread if other is not ref]


def _as_float(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: function(other, self.get())
    return lambda self, *others: function(self.get(), *others)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(LazyScalar, f"__{_name}__", _as_float(getattr(operator, _name)))
    setattr(LazyScalar, f"__r{_name}__", _as_float(getattr(operator, _name), reflected=True))
for _name in ("lt", "le", "eq", "ne", "ge", "neg", "pos", "abs"):
    setattr(LazyScalar, f"__{_name}__", _as_float(getattr(operator, _name)))
for _function in (bool, int, str, repr, format, hash, round, math.trunc):
    setattr(LazyScalar, f"__{_function.__name__}__", _as_float(_function))
numbers.Real.register(LazyScalar)
