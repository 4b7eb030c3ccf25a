"""Times the parts of a save, and the stall that ends an asynchronous one.

The functions that write differ by Core and by format, and most are torch's. So they are wrapped
only for the length of a save, and only if the job has imported them.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any

from megatron.hotpath.base.wrapping import Function, shadowed
from megatron.hotpath.engine import Call, Swap
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.loops import Loop
from megatron.hotpath.job.monitors.record import waits
from megatron.hotpath.job.step import phases, stacks

if TYPE_CHECKING:
    from megatron.hotpath.job.monitors.record.recorder import Recorder

stacks.declare(__file__, stacks.Role.HIDDEN)

_WRITERS = (
    "torch:save",
    "torch.distributed.checkpoint.filesystem:FileSystemWriter.write_data",
    "torch.distributed.checkpoint.filesystem:FileSystemWriter.finish",
    # Older Cores run a synchronous save as an asynchronous request.
    "megatron.core.dist_checkpointing.strategies.async_utils:AsyncRequest.execute_sync",
)


class _Parts:
    """Adds the training thread's own time in some functions to the step's parts of a save."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder, self._in_a_part = recorder, False
        self._seconds = recorder.save_seconds = recorder.save_seconds or {}

    def timing(self, part: str, target: str) -> contextlib.AbstractContextManager[None]:
        module, _, qualname = target.partition(":")
        holder, _, name = qualname.rpartition(".")
        owner = (
            getattr(sys.modules.get(module), holder, None) if holder else sys.modules.get(module)
        )
        if not isinstance(original := getattr(owner, name, None), FunctionType):
            return contextlib.nullcontext()
        return shadowed(owner, name, self._timed(part, original))

    def _timed(self, part: str, original: Function) -> Function:
        recorder = self._recorder

        @functools.wraps(original)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._in_a_part or threading.get_ident() != recorder.thread:
                return original(*args, **kwargs)
            self._in_a_part, began = True, recorder.own_seconds()
            try:
                return original(*args, **kwargs)
            finally:
                self._in_a_part, took = False, max(0.0, recorder.own_seconds() - began)
                self._seconds[part] = self._seconds.get(part, 0.0) + took

        return timed


@contextlib.contextmanager
def _saving(loop: Loop, call: Call) -> Iterator[None]:
    with contextlib.ExitStack() as wrapped:
        if waits.recorder and Phase.ITERATION in phases.stack:
            parts = _Parts(waits.recorder)
            wrapped.enter_context(parts.timing("state", loop.functions.collect_state))
            # An asynchronous save may pickle a writer for its worker, which a wrapper would break.
            for target in () if loop.setting("checkpoint", "async_save") else _WRITERS:
                wrapped.enter_context(parts.timing("write", target))
        yield


@contextlib.contextmanager
def _as_checkpoint_time(recorder: "Recorder") -> Iterator[None]:
    recorder.enter(Phase.CHECKPOINT)
    try:
        yield
    finally:
        recorder.exit(Phase.CHECKPOINT)


def _finishing(loop: Loop, call: Call) -> contextlib.AbstractContextManager[None] | None:
    """Record the stall that ends an asynchronous save as checkpoint time.

    This runs in every step, so only the recorder is told. It opens no phase and no NVTX range.
    """
    if waits.recorder and loop.running and loop.setting("checkpoint", "async_save"):
        return _as_checkpoint_time(waits.recorder)
    return None


def swaps(loop: Loop) -> Iterator[Swap]:
    yield loop.hook(
        "finish_async_save",
        _finishing,
        innermost=True,  # in Megatron-LM the same call begins the step
        provides="the stalls of asynchronous saves",
    )
    if loop.functions.save:
        yield loop.hook("save", _saving, innermost=True, provides="the parts of a save")
