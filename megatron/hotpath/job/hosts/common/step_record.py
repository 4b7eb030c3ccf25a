"""Keeps the step record while a loop runs."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from megatron.hotpath.base import settings
from megatron.hotpath.base.wrapping import Function, argument
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.hosts.common import loop
from megatron.hotpath.job.hosts.host import Host
from megatron.hotpath.job.patches import step_record

if TYPE_CHECKING:
    from megatron.hotpath.job.recording.steps.recorder import Recorder


_OPERATIONS = "num_floating_point_operations_so_far"
_CALCULATOR = "megatron.core.num_microbatches_calculator"


class _Progress:
    """Adds to each step what Megatron's loop knows of it."""

    def __init__(self, host: Host, recorder: "Recorder") -> None:
        self._recorder = recorder
        # From Core 0.21, the model's is that of its position embeddings.
        self._length = host.setting("dataset", "seq_length", host.setting("model", "seq_length", 0))
        self._operations: float | None = None  # so far
        self._other_bytes = 0

    def note(self, operations: Any) -> None:
        calculator, counts = sys.modules[_CALCULATOR], self._recorder.counts
        counts["microbatches"] = calculator.get_num_microbatches()
        counts["tokens"] = calculator.get_current_running_global_batch_size() * self._length
        if isinstance(operations, int | float):  # reading a tensor would be a wait
            if self._operations is not None:
                counts["mega_operations"] = round(max(0, operations - self._operations) / 1e6)
            self._operations = operations
        # Once, when NCCL has made its buffers: the call takes a lock in the driver.
        if self._recorder.steps == 1 and torch.cuda.is_initialized():
            free, total = torch.cuda.mem_get_info()
            self._other_bytes = max(0, total - free - torch.cuda.memory_reserved())
        counts["other_gpu_bytes"] = self._other_bytes


_progress: _Progress | None = None


@contextlib.contextmanager
def _recording(host: Host) -> Iterator[None]:
    global _progress
    directory = settings.current.record_dir(host.setting("logger", "tensorboard_dir"))
    if directory is None:
        yield
        return
    from megatron.hotpath.job.hosts.common import attempt  # a job can train without its imports

    with step_record.recording(directory, *attempt.describe(host)) as recorder:
        _progress = _Progress(host, recorder)
        try:
            yield
        finally:
            _progress = None


def _decide_exit(original: Function, module: ModuleType) -> Function:
    pick = argument(original, _OPERATIONS)

    @functools.wraps(original)
    def checkpoint_and_decide_exit(*args: Any, **kwargs: Any) -> Any:
        if _progress:
            _progress.note(pick(args, kwargs))
        return original(*args, **kwargs)

    return checkpoint_and_decide_exit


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
        Swap(
            host.functions.decide_exit,
            _decide_exit,
            parameters=(_OPERATIONS,),
            provides="tokens and operations in the record",
        ),
    )
