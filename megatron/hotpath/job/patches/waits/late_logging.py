"""Removes the waits from the logging path of a step that prints nothing.

`training_log` runs every step. It hands the loss to TensorBoard, which reads it from the device,
and builds a default tensor from a Python list, which waits for the device too.

We hold a step's scalars until the next gate has read them, then write them with their own step
and time. A step that prints has waited anyway and writes at once. A checkpoint, the end of
training and a crash also write what is held.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from megatron.hotpath.base import console
from megatron.hotpath.base.wrapping import Function, shadowed
from megatron.hotpath.engine import ITSELF, Call, Patch, Swap
from megatron.hotpath.job.loops import BRIDGE, Loop, for_each_loop
from megatron.hotpath.job.step import frames, lazy
from megatron.hotpath.job.step.device import training_device

_PATIENCE_SECONDS = 10

_held: list[tuple[Function, str, Any, Any, float, tuple[Any, ...], dict[str, Any]]] = []


def _write_held(*_: object) -> None:
    held, _held[:] = _held[:], []
    for add_scalar, tag, value, step, walltime, rest, more in held:
        value = float(value) if isinstance(value, lazy.LazyScalar) else value
        add_scalar(tag, value, step, walltime, *rest, **more)


def _holding(writer: Any) -> contextlib.AbstractContextManager[None]:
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
        if isinstance(scalar_value, torch.Tensor):
            on_device = scalar_value.device.type == training_device()
            scalar_value = lazy.LazyScalar(scalar_value) if on_device else scalar_value.item()
        walltime = walltime or time.time()
        _held.append((add_scalar, tag, scalar_value, global_step, walltime, rest, more))

    return shadowed(writer, "add_scalar", hold)


class _CopyWithoutWaiting(TorchFunctionMode):
    """Turns `torch.tensor(data, device="cuda")`, which waits, into a copy from pinned memory."""

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.tensor and kwargs.get("device") == "cuda" and type(args[0]) is list:
            staged = func(*args, **kwargs | {"device": "cpu", "pin_memory": True})
            return staged.to("cuda", non_blocking=True)
        return func(*args, **kwargs)


def _flush(loop: Loop) -> None:
    if _held:
        _write_held()
        loop.tensorboard().flush()


def _can_be_read() -> bool:
    """Return whether the GPU finishes soon. In a crash it may be broken or stuck."""
    unread = any(
        isinstance(value, lazy.LazyScalar) and value.value is None for _, _, value, *_ in _held
    )
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while unread and torch.cuda.is_initialized() and not torch.cuda.current_stream().query():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


@contextlib.contextmanager
def _flushing_at_the_end(loop: Loop) -> Iterator[None]:
    try:
        yield
    except BaseException as ending:
        try:
            if _can_be_read():
                _flush(loop)
            else:
                console.warn("TensorBoard lacks the last step: the GPU did not give its values")
        except Exception as error:
            if isinstance(ending, SystemExit):  # a planned early exit, so this error is the news
                raise
            console.warn(f"TensorBoard lacks the last step: {error!r}")  # the crash matters more
        raise
    _flush(loop)


@contextlib.contextmanager
def _logging(loop: Loop, call: Call) -> Iterator[None]:
    if not loop.running:  # nothing would write the last step's values
        yield
        return
    _write_held()
    prints = loop.logged_step(call) % loop.setting("logger", "log_interval") == 0
    writer = loop.tensorboard()
    holds = writer and not frames.user_wrapper_of(writer.add_scalar)
    with (
        _holding(writer) if holds else contextlib.nullcontext(),
        contextlib.nullcontext() if prints else _CopyWithoutWaiting(),
    ):
        yield
    if prints:
        _write_held()


def _leaving_on_device(original: Function) -> Function:
    """Keep the gradient norm lazy in Bridge's log, which reads it whether or not it will print."""

    def coerce_log_scalar(value: Any, **kwargs: Any) -> Any:
        if isinstance(value, lazy.LazyScalar) and not kwargs:
            return value
        if isinstance(value, torch.Tensor) and value.is_cuda and not kwargs:
            return frames.lazy_or_float(value)
        return original(value, **kwargs)

    return coerce_log_scalar


def _loop_swaps(loop: Loop) -> tuple[Swap, ...]:
    return (
        loop.hook("log", _logging, parameters=loop.log_parameters),
        loop.hook("save_and_time", _write_held),  # a job that resumes will not log this step again
        loop.while_training(_flushing_at_the_end),
    )


PATCH = Patch(
    name="late-logging",
    reason="training_log waits for the GPU on every step, even one that prints nothing.",
    swaps=(
        *for_each_loop(_loop_swaps),
        Swap(
            "megatron.bridge.training.utils.train_utils:_coerce_log_scalar",
            _leaving_on_device,
            loop=BRIDGE.module,
            stands_for=(ITSELF,),
        ),
    ),
)
