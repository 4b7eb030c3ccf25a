"""Removes the waits from the log of a step that prints nothing, and leaves one in a step that does.

`training_log` runs every step. It hands the loss to TensorBoard and W&B, which read it from the
device, and builds a default tensor from a Python list, which waits for the device too.

We hold a step's values until the next gate has read them, then write them under their own step.
A step that prints reads all its numbers in one transfer, and writes at once. A checkpoint, the end
of training and a crash also write what is held.
"""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

import torch

from megatron.hotpath.base import console
from megatron.hotpath.base.wrapping import Function, shadowed
from megatron.hotpath.engine import ITSELF, Call, Patch, Swap
from megatron.hotpath.job.loops import BRIDGE, Loop, for_each_loop
from megatron.hotpath.job.patches.waits import uploads, writers
from megatron.hotpath.job.step import frames, lazy
from megatron.hotpath.job.step.device import training_device

_PATIENCE_SECONDS = 10
_EXPERTS = "megatron.core.transformer.moe.moe_logging"
_BY_LAYER = f"{_EXPERTS}:_log_per_layer"  # it calls `tolist()`, for --moe-per-layer-logging

_scalars, _row = writers.HeldScalars(), writers.HeldRow()


def _write_held(*_: object) -> None:
    try:
        _scalars.write()
    finally:
        _row.write()


def _has_unread() -> bool:
    return _scalars.has_unread() or _row.has_unread()


class _WithoutWaiting(uploads.FillingScalars):
    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if (
            func is torch.Tensor.tolist
            and frames.nearest_caller() == (_BY_LAYER, True)
            and not frames.user_code_that_sees_result()
        ):
            return lazy.each_of(args[0])
        return super().__torch_function__(func, types, args, kwargs)


def _item(total: torch.Tensor, version: int, value: lazy.LazyScalar) -> float:
    return float(value) if total._version == version else torch.Tensor.item(total)


@contextlib.contextmanager
def _sharing_one_read(totals: Any) -> Iterator[None]:
    """Have the block's first read fetch the summed losses too, which the log reads one by one."""

    def include_totals() -> None:
        for total in totals.values():
            if (
                type(total) is torch.Tensor
                and total.numel() == 1
                and total.is_floating_point()
                and total.device.type == training_device()
                and not total.is_inference()
            ):
                item = functools.partial(_item, total, total._version, lazy.LazyScalar(total))
                answers.enter_context(shadowed(total, "item", item))

    with contextlib.ExitStack() as answers, lazy.before_the_next_read(include_totals):
        yield


def _flush(loop: Loop) -> None:
    had_scalars = bool(_scalars)
    _write_held()
    if had_scalars:
        loop.tensorboard().flush()


def _can_be_read() -> bool:
    """Return whether the GPU finishes soon. In a crash it may be broken or stuck."""
    unread = _has_unread()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while unread and torch.cuda.is_initialized() and not torch.cuda.current_stream().query():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


@contextlib.contextmanager
def _flushing_at_the_end(loop: Loop) -> Iterator[None]:
    loop.holds_wandb = True
    try:
        yield
    except BaseException as ending:
        try:
            if _can_be_read():
                _flush(loop)
            else:
                console.warn("The last step is not logged: the GPU did not give its values")
        except Exception as error:
            if isinstance(ending, SystemExit):  # a planned early exit, so this error is the news
                raise
            console.warn(f"The last step is not logged: {error!r}")  # the crash matters more
        raise
    finally:
        loop.holds_wandb = False
    _flush(loop)


@contextlib.contextmanager
def _logging(loop: Loop, call: Call) -> Iterator[None]:
    if not loop.running:  # nothing would write the last step's values
        yield
        return
    _write_held()
    writer, wandb = loop.tensorboard(), loop.wandb()
    with contextlib.ExitStack() as contexts:
        if writer and not frames.user_wrapper_of(writer.add_scalar):
            contexts.enter_context(_scalars.holding(writer))
        if wandb and not loop.user_code_in_wandb():
            contexts.enter_context(_row.holding(wandb))
        if type(totals := call.arguments.get("total_loss_dict")) is dict:
            contexts.enter_context(_sharing_one_read(totals))
        with _WithoutWaiting():
            yield
    if not _has_unread():  # the step has printed
        _write_held()


def _leaving_on_device(original: Function) -> Function:
    """Keep the norms lazy in Bridge's log, which reads them whether or not it will print."""

    def coerce_log_scalar(value: Any, **kwargs: Any) -> Any:
        if isinstance(value, lazy.LazyScalar):
            return value.then(functools.partial(original, **kwargs))
        if isinstance(value, torch.Tensor) and value.is_cuda and not kwargs:
            return frames.lazy_or_float(value)
        return original(value, **kwargs)

    return coerce_log_scalar


def _loop_swaps(loop: Loop) -> tuple[Swap, ...]:
    tracker = tuple(f"{_EXPERTS}:MoEMetricsTracker.{name}" for name in ("report", "_log_per_layer"))
    return (
        loop.hook("log", _logging, trusts=tracker),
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
