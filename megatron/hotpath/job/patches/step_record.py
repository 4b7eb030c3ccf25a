"""Records each step's phases, and the time in them spent waiting for other ranks.

Upstream's timers stall the GPU, and cannot tell a slow rank from those that wait for it. Every
collective ends in a method of torch's ProcessGroup or Work, so timing those finds the waits
whoever asked for them. The wrappers pass everything through and add no collective.
"""

import contextlib
import functools
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from threading import get_ident
from types import ModuleType
from typing import TYPE_CHECKING, Any

from megatron.hotpath.base import console
from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.step import phases

if TYPE_CHECKING:
    from megatron.hotpath.formats.pulse import Stream
    from megatron.hotpath.formats.record import Start
    from megatron.hotpath.job.recording.steps.recorder import Recorder


# Those that can block, or on NCCL run on the caller's stream. Their names vary with torch's age.
_COLLECTIVES = (
    "allreduce",
    "allreduce_coalesced",
    "allgather",
    "_allgather_base",
    "all_gather_single",
    "allgather_into_tensor_coalesced",
    "all_gather_single_coalesced",
    "_reduce_scatter_base",
    "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced",
    "reduce_scatter_single_coalesced",
    "_end_coalescing",
    "barrier",
)

_PEAKS = ("allocated_bytes", "reserved_bytes")

_recorder: "Recorder | None" = None


@contextlib.contextmanager
def recording(directory: Path, start: "Start", in_a_group: bool) -> Iterator["Recorder"]:
    """`in_a_group`: of ranks that wait for each other inside a pass."""
    from megatron.hotpath.job.recording.clock import device_clock
    from megatron.hotpath.job.recording.steps.recorder import Recorder

    global _recorder
    allocator = _allocator() if (clock := device_clock()) else None
    _recorder = recorder = Recorder(directory.absolute(), start, clock, allocator, in_a_group)
    try:
        with phases.heard_by(recorder):
            yield recorder
    finally:
        _recorder = None
        recorder.close()
        if recorder.steps:
            console.say(f"To see where the time went: hotpath report {shlex.quote(str(directory))}")


def _allocator() -> Callable[[], dict[str, int]]:
    import torch

    device = torch.cuda.current_device()

    def counts() -> dict[str, int]:
        # The peaks are never reset, since Megatron logs them.
        try:
            stats = torch.cuda.memory_stats_as_nested_dict(device)
            peaks = {name: stats[name]["all"]["peak"] for name in _PEAKS}
            return {"allocator_retries": stats["num_alloc_retries"], **peaks}
        except (RuntimeError, KeyError):  # another allocator than torch's caching one
            return {}

    return counts


def _in_sampled_backward(recorder: "Recorder") -> bool:
    """On a GPU it runs on autograd's thread, while the training thread stands still."""
    return recorder.sampling and sys.modules["torch"]._C._current_graph_task_id() != -1


def _as_wait(original: Function, *, rare: bool) -> Function:
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = _recorder
        if (
            recorder is None
            or not (recorder.rare_waits if rare else recorder.frequent_waits)[recorder.slot]
            or not (get_ident() == recorder.thread or _in_sampled_backward(recorder))
        ):
            return original(self, *args, **kwargs)
        recorder.enter_wait(rare)
        try:
            return original(self, *args, **kwargs)
        finally:
            recorder.exit_wait()

    return wait


def _wait_in(qualname: str, *, rare: bool = False, optional: bool = False) -> Swap:
    def replace(original: Function, module: ModuleType) -> Any:
        wait: Any = _as_wait(original, rare=rare)
        # pybind11 knows a call from a method's own override by this name; under any other, a
        # ProcessGroup written in Python would recurse.
        wait.__code__ = wait.__code__.replace(co_name=qualname.rpartition(".")[2])
        return functools.wraps(original)(wait)

    return Swap(f"torch.distributed:{qualname}", replace, optional=optional)


class _GatherHandle:
    """A parameter gather is awaited inside forward, where a GPU's other waits are not timed."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

    def _wait(self) -> Any:
        return self._handle.wait()

    wait = _as_wait(_wait, rare=True)


def _start_param_sync(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def start_param_sync(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if _recorder is not None and getattr(self, "param_gather_handle", None) is not None:
            self.param_gather_handle = _GatherHandle(self.param_gather_handle)
        return result

    return start_param_sync


def stream() -> "Stream | None":
    return recorder.stream() if (recorder := _recorder) else None


def as_checkpoint(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Call it, and record its time as the checkpoint's, with no NVTX range or other listener."""
    if (recorder := _recorder) is None:
        return function(*args, **kwargs)
    recorder.enter(Phase.CHECKPOINT)
    try:
        return function(*args, **kwargs)
    finally:
        recorder.exit(Phase.CHECKPOINT)


PATCH = Patch(
    name="step-record",
    reason="Records each rank's phases and waits in every step, for `hotpath report`.",
    swaps=(
        _wait_in("Work.wait"),
        _wait_in("ProcessGroup.broadcast", rare=True),  # how a batch reaches its tensor group
        *(_wait_in(f"ProcessGroup.{name}", optional=True) for name in _COLLECTIVES),
        Swap(
            "megatron.core.distributed.param_and_grad_buffer:"
            "_ParamAndGradBucketGroup.start_param_sync",
            _start_param_sync,
            provides="waits for parameter gathers",
        ),
    ),
    requires=("phases",),
    asked_by=("--hotpath-dir",),
    needs_loop=True,
)
