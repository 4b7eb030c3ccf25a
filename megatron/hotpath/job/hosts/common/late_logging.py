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

from megatron.hotpath.base import console
from megatron.hotpath.base.wrapping import Function, shadowed
from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job.hosts.common import loop
from megatron.hotpath.job.hosts.host import Host
from megatron.hotpath.job.step import callers, late

_PATIENCE_SECONDS = 10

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


def _read_held() -> bool:
    """On the way out the device may be broken, or stuck in a collective. Neither may keep us."""
    done = threading.Event()
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def attempt() -> None:
        # A read on the new thread's own stream would not wait for the values to be computed.
        with contextlib.suppress(RuntimeError), torch.cuda.stream(stream):
            for _, _, value, *_ in _held:
                if isinstance(value, late.Late):
                    float(value)
            done.set()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(_PATIENCE_SECONDS)
    return done.is_set()


@contextlib.contextmanager
def _flushing_at_the_end(host: Host) -> Iterator[None]:
    try:
        yield
    except BaseException as ending:
        try:
            if _read_held():
                _flush(host)
            else:
                console.warn("TensorBoard lacks the last step: the GPU did not give its values")
        except Exception as error:
            if isinstance(ending, SystemExit):  # which is how a loop ends early, as planned
                raise
            console.warn(f"TensorBoard lacks the last step: {error!r}")  # the crash matters more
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
            holds = writer and not callers.foreign(writer.add_scalar)
            with (
                _holding(writer) if holds else contextlib.nullcontext(),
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
