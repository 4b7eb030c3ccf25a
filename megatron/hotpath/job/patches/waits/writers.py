"""Holds what a step gives TensorBoard and W&B until its numbers have been read from the GPU."""

import contextlib
import functools
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from megatron.hotpath.base.wrapping import Function, shadowed
from megatron.hotpath.job.step import lazy
from megatron.hotpath.job.step.device import is_capturing, training_device

_NUMBERS = (int, float, lazy.LazyScalar)


def _kept(value: Any) -> Any:
    """Return a tensor of one element as a number, which is lazy if the tensor is on the GPU."""
    if type(value) is not torch.Tensor or value.numel() != 1 or value.dtype is torch.bool:
        return value
    if value.device.type != training_device():
        return value.item()
    return lazy.LazyScalar(value, float if value.is_floating_point() else int)


def _real(value: Any) -> Any:
    return value.get() if isinstance(value, lazy.LazyScalar) else value


def _is_unread(value: Any) -> bool:
    return isinstance(value, lazy.LazyScalar) and value.value is None


class HeldScalars:
    """TensorBoard's scalars, each with its own step and time."""

    def __init__(self) -> None:
        self._held: deque[tuple[Function, str, Any, tuple[Any, ...], dict[str, Any]]] = deque()

    def __bool__(self) -> bool:
        return bool(self._held)

    def has_unread(self) -> bool:
        return any(_is_unread(value) for _, _, value, _, _ in self._held)

    def holding(self, writer: Any) -> contextlib.AbstractContextManager[None]:
        add_scalar = writer.add_scalar

        def hold(
            tag: str,
            scalar_value: Any,
            global_step: Any = None,
            walltime: Any = None,
            *rest: Any,
            **more: Any,
        ) -> None:
            # Values on the host are held too, which keeps every series in order.
            when = (global_step, walltime or time.time())
            self._held.append((add_scalar, tag, _kept(scalar_value), (*when, *rest), more))

        return shadowed(writer, "add_scalar", hold)

    def write(self) -> None:
        held, self._held = self._held, deque()
        for add_scalar, tag, value, rest, more in held:
            add_scalar(tag, _real(value), *rest, **more)


class _Row(NamedTuple):
    log: Function
    step: int
    values: dict[str, Any]


class HeldRow:
    """One step's values for W&B, which get there in a single call.

    W&B drops a value whose step is below its last. So the row is also written before anyone else
    logs to the run or finishes it.
    """

    def __init__(self) -> None:
        self._row: _Row | None = None
        self._behind: list[Function] = []  # other callers' writes, which could not read the row
        self._guards = contextlib.ExitStack()
        self._lock = threading.RLock()
        self._thread = threading.get_ident()
        os.register_at_fork(after_in_child=self._forget)

    def has_unread(self) -> bool:
        return self._row is not None and any(map(_is_unread, self._row.values.values()))

    @contextlib.contextmanager
    def holding(self, wandb: Any) -> Iterator[None]:
        log, is_first = wandb.log, True
        self._thread = threading.get_ident()

        def hold(data: Any, step: Any = None, *rest: Any, **more: Any) -> Any:
            nonlocal is_first
            if type(data) is not dict or threading.get_ident() != self._thread:
                return self._after_the_row(log, data, step, *rest, **more)
            values = {name: _kept(value) for name, value in data.items()}
            plain = all(isinstance(value, _NUMBERS) for value in values.values())
            # The first call goes at once if it can, so that `wandb.run.step` advances as on stock.
            opens, is_first = is_first and not any(map(_is_unread, values.values())), False
            if opens or step is None or rest or more or not plain:
                given = {k: _real(v) for k, v in data.items()}
                return self._after_the_row(log, given, step, *rest, **more)
            if self._row is not None and (self._row.step != step or self._behind):
                self.write()
            self._row = self._row or _Row(log, step, {})
            self._row.values.update(values)
            return None

        run = getattr(wandb, "run", None)
        try:
            with shadowed(wandb, "log", functools.wraps(log)(hold)), self._guarding(run):
                yield
        finally:
            if self._row is not None:
                self._guards.enter_context(self._guarding(wandb, run))

    @contextlib.contextmanager
    def _guarding(self, *owners: Any) -> Iterator[None]:
        with contextlib.ExitStack() as guards:
            for owner in owners:
                # Each way to log ends in the run's `_log`, even a method that was bound earlier.
                for name in ("_log" if hasattr(owner, "_log") else "log", "finish"):
                    if original := getattr(owner, name, None):
                        guards.enter_context(shadowed(owner, name, self._guard(original)))
            yield

    def _guard(self, original: Function) -> Function:
        @functools.wraps(original)
        def after_the_row(*args: Any, **kwargs: Any) -> Any:
            return self._after_the_row(original, *args, **kwargs)

        return after_the_row

    def _after_the_row(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            if self.has_unread() and not self._may_read() and function.__name__ != "finish":
                # The caller may go on to change its dict.
                args = tuple(dict(each) if type(each) is dict else each for each in args)
                kwargs = {k: dict(v) if type(v) is dict else v for k, v in kwargs.items()}
                return self._behind.append(functools.partial(function, *args, **kwargs))
            self.write()
        return function(*args, **kwargs)

    def _may_read(self) -> bool:
        return threading.get_ident() == self._thread and not is_capturing()

    def write(self) -> None:
        with self._lock:
            row, behind, self._row, self._behind = self._row, self._behind, None, []
            self._guards.close()
            if row is not None:
                row.log({name: _real(value) for name, value in row.values.items()}, row.step)
            for call in behind:
                call()

    def _forget(self) -> None:
        self._row, self._behind, self._lock = None, [], threading.RLock()
