"""Keeps the step record while a loop runs."""

import contextlib
import functools
from types import ModuleType
from typing import Any

from megatron.hotpath.base import settings
from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.hosts.common import loop
from megatron.hotpath.job.hosts.host import Host
from megatron.hotpath.job.patches import step_record


def _recording(host: Host) -> contextlib.AbstractContextManager[Any]:
    directory = settings.current.record_dir(host.setting("logger", "tensorboard_dir"))
    if directory is None:
        return contextlib.nullcontext()
    return step_record.recording(directory, host.steps_done() + 1)


def _finish_async_save(original: Function, module: ModuleType) -> Function:
    """The stall that ends an asynchronous save is the checkpoint's too."""

    @functools.wraps(original)
    def maybe_finalize_async_save(*args: Any, **kwargs: Any) -> Any:
        if loop.running and loop.running.setting("checkpoint", "async_save"):
            return step_record.as_checkpoint(original, *args, **kwargs)
        return original(*args, **kwargs)

    return maybe_finalize_async_save


def swaps(host: Host) -> tuple[Swap, ...]:
    stalls = "the stalls of asynchronous saves"
    return (
        loop.around_training(host, _recording),
        Swap(host.functions.finish_async_save, _finish_async_save, provides=stalls),
    )
