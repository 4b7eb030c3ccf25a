"""No wait in the logging path of a step that prints nothing.

`training_log` runs every step. It hands the loss to TensorBoard, which reads it from the device,
and builds a default tensor from a Python list, which waits for the device too.

We hold a step's scalars until the next gate has read them, then write them with their own step
and time. A step that prints has waited anyway and writes at once. So does a checkpoint, the end
of training, and a crash.
"""

import contextlib
import functools
import inspect
import threading
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job.step import late

type Function = Callable[..., Any]

_TRAINING = "megatron.training.training"
_CRASH_PATIENCE_SECONDS = 10

_held: list[tuple[Function, str, Any, Any, float, dict[str, Any]]] = []


def _write_held() -> None:
    held, _held[:] = _held[:], []
    for add_scalar, tag, value, step, walltime, more in held:
        add_scalar(
            tag, float(value) if isinstance(value, late.Late) else value, step, walltime, **more
        )


@contextlib.contextmanager
def _holding(writer: Any) -> Iterator[None]:
    own, add_scalar = vars(writer).get("add_scalar"), writer.add_scalar

    def hold(
        tag: str, scalar_value: Any, global_step: Any = None, walltime: Any = None, **more: Any
    ) -> None:
        # Host values wait too, which keeps every series in order.
        if isinstance(scalar_value, torch.Tensor):
            on_device = scalar_value.device.type == late.device()
            scalar_value = late.Late(scalar_value) if on_device else scalar_value.item()
        _held.append((add_scalar, tag, scalar_value, global_step, walltime or time.time(), more))

    writer.add_scalar = hold
    try:
        yield
    finally:
        del writer.add_scalar
        if own is not None:
            writer.add_scalar = own


class _CopyWithoutWaiting(TorchFunctionMode):
    """`torch.tensor(data, device="cuda")` synchronises; a copy from pinned memory does not."""

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.tensor and kwargs.get("device") == "cuda" and type(args[0]) is list:
            staged = func(*args, **kwargs | {"device": "cpu", "pin_memory": True})
            return staged.to("cuda", non_blocking=True)
        return func(*args, **kwargs)


def _training_log(original: Function, module: ModuleType) -> Function:
    position = list(inspect.signature(original).parameters).index("iteration")

    @functools.wraps(original)
    def training_log(*args: Any, **kwargs: Any) -> Any:
        _write_held()
        iteration = args[position] if position < len(args) else kwargs["iteration"]
        prints = iteration % module.get_args().log_interval == 0
        writer = module.get_tensorboard_writer()
        with (
            _holding(writer) if writer else contextlib.nullcontext(),
            contextlib.nullcontext() if prints else _CopyWithoutWaiting(),
        ):
            result = original(*args, **kwargs)
        if prints:
            _write_held()
        return result

    return training_log


def _before_checkpoint(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def save_checkpoint_and_time(*args: Any, **kwargs: Any) -> Any:
        _write_held()  # a job resumed from here will not log this step again
        return original(*args, **kwargs)

    return save_checkpoint_and_time


def _flush(module: ModuleType) -> None:
    if _held:
        _write_held()
        module.get_tensorboard_writer().flush()


def _flush_after_a_crash(module: ModuleType) -> None:
    """The device may be broken, or stuck in a collective. Neither may hide the real error."""

    def attempt() -> None:
        with contextlib.suppress(Exception):
            _flush(module)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(_CRASH_PATIENCE_SECONDS)


def _at_the_end(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def train(*args: Any, **kwargs: Any) -> Any:
        try:
            result = original(*args, **kwargs)
        except BaseException:
            _flush_after_a_crash(module)
            raise
        _flush(module)
        return result

    return train


PATCH = Patch(
    name="late-logging",
    reason="training_log waits for the GPU on every step, even one that prints nothing.",
    swaps=(
        Swap(
            f"{_TRAINING}:training_log",
            _training_log,
            needs=("get_args", "get_tensorboard_writer"),
            parameters=("iteration",),
        ),
        Swap(f"{_TRAINING}:save_checkpoint_and_time", _before_checkpoint),
        Swap(f"{_TRAINING}:train", _at_the_end),
    ),
)
