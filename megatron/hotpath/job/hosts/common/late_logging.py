"""No wait in the logging path of a step that prints nothing.

`training_log` runs every step. It hands the loss to TensorBoard, which reads it from the device,
and builds a default tensor from a Python list, which waits for the device too.

We hold a step's scalars until the next gate has read them, then write them with their own step
and time. A step that prints has waited anyway and writes at once. So does a checkpoint, the end
of training, and a crash.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from megatron.hotpath.base.wrapping import Function, shadowed
from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job.hosts.common import loop
from megatron.hotpath.job.hosts.host import Host
from megatron.hotpath.job.step import late

_CRASH_PATIENCE_SECONDS = 10

_held: list[tuple[Function, str, Any, Any, float, dict[str, Any]]] = []


def _write_held() -> None:
    held, _held[:] = _held[:], []
    for add_scalar, tag, value, step, walltime, more in held:
        add_scalar(
            tag, float(value) if isinstance(value, late.Late) else value, step, walltime, **more
        )


def _holding(writer: Any) -> contextlib.AbstractContextManager[None]:
    add_scalar = writer.add_scalar

    def hold(
        tag: str, scalar_value: Any, global_step: Any = None, walltime: Any = None, **more: Any
    ) -> None:
        # Host values wait too, which keeps every series in order.
        if isinstance(scalar_value, torch.Tensor):
            on_device = scalar_value.device.type == late.device()
            scalar_value = late.Late(scalar_value) if on_device else scalar_value.item()
        _held.append((add_scalar, tag, scalar_value, global_step, walltime or time.time(), more))

    return shadowed(writer, "add_scalar", hold)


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


def _flush(host: Host) -> None:
    if _held:
        _write_held()
        host.tensorboard().flush()


def _flush_after_a_crash(host: Host) -> None:
    """The device may be broken, or stuck in a collective. Neither may hide the real error."""

    def attempt() -> None:
        with contextlib.suppress(Exception):
            _flush(host)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(_CRASH_PATIENCE_SECONDS)


@contextlib.contextmanager
def _flushing_at_the_end(host: Host) -> Iterator[None]:
    try:
        yield
    except BaseException:
        _flush_after_a_crash(host)
        raise
    _flush(host)


def swaps(host: Host) -> tuple[Swap, ...]:
    def replace(original: Function, module: ModuleType) -> Function:
        pick_step = host.logged_step(original)

        @functools.wraps(original)
        def training_log(*args: Any, **kwargs: Any) -> Any:
            if not loop.running:  # nothing would write the last step's values
                return original(*args, **kwargs)
            _write_held()
            prints = pick_step(args, kwargs) % host.setting("logger", "log_interval") == 0
            writer = host.tensorboard()
            with (
                _holding(writer) if writer else contextlib.nullcontext(),
                contextlib.nullcontext() if prints else _CopyWithoutWaiting(),
            ):
                result = original(*args, **kwargs)
            if prints:
                _write_held()
            return result

        return training_log

    return (
        Swap(host.functions.log, replace),
        # A job that resumes from this checkpoint will not log this step again.
        loop.calling_first(host.functions.save_and_time, _write_held),
        loop.around_training(host, _flushing_at_the_end),
    )


PATCH = Patch(
    name="late-logging",
    reason="training_log waits for the GPU on every step, even one that prints nothing.",
    swaps=(),
)
