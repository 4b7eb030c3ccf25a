"""Times the waits for other ranks, for the step record.

Every collective ends in a method of torch's ProcessGroup or Work, so timing those methods finds the
waits whoever asked for them. The wrappers pass everything through.
"""

import sys
from threading import get_ident
from typing import TYPE_CHECKING, Any

from megatron.hotpath.base.wrapping import Function, with_code_name
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.loops.core_steps import late
from megatron.hotpath.job.step import stacks

if TYPE_CHECKING:
    from megatron.hotpath.job.monitors.record.recorder import Recorder
    from megatron.hotpath.job.monitors.record.start_up import StartUp

# The collectives that can block, or that NCCL runs on the caller's stream. Names vary by torch.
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
    "reduce_scatter",
    "alltoall",
    "alltoall_base",
    "all_to_all_single",
    "gather",
    "scatter",
    "_end_coalescing",
    "barrier",
)

recorder: "Recorder | None" = None  # set while a loop is recorded
start_up: "StartUp | None" = None  # set until a loop begins

stacks.declare(__file__, stacks.Role.WAITS)


def _in_sampled_backward(recorder: "Recorder | StartUp") -> bool:
    """Return whether this is autograd's thread, in a pass whose waits are sampled."""
    return recorder.sampling and sys.modules["torch"]._C._current_graph_task_id() != -1


def _as_wait(original: Function, *, rare: bool) -> Function:
    """Wrap a method so that its time counts as a wait. A `rare` one is timed inside every pass."""

    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        now = recorder or start_up
        if (
            now is None
            or not (now.rare_waits if rare else now.frequent_waits)[now.slot]
            or not (get_ident() == now.thread or _in_sampled_backward(now))
        ):
            return original(self, *args, **kwargs)
        now.enter_wait(rare)
        try:
            return original(self, *args, **kwargs)
        finally:
            now.exit_wait()

    return wait


def _as_one_wait(original: Function) -> Function:
    return _as_wait(original, rare=False)


def _wait_in(qualname: str, *, rare: bool = False, optional: bool = False) -> Swap:
    def replace(original: Function) -> Function:
        return with_code_name(_as_wait(original, rare=rare), qualname.rpartition(".")[2])

    return Swap(f"torch.distributed:{qualname}", replace, optional=optional)


class _GatherHandle:
    """Times the wait for a parameter gather.

    That wait is in forward, where on a GPU other waits are timed only in sampled passes.
    """

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

    def _wait(self) -> Any:
        return self._handle.wait()

    wait = _as_wait(_wait, rare=True)


def _start_param_sync(original: Function) -> Function:
    def start_param_sync(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if recorder is not None and getattr(self, "param_gather_handle", None) is not None:
            self.param_gather_handle = _GatherHandle(self.param_gather_handle)
        return result

    return start_param_sync


# In a loop on Core, all buckets' gathers after an update are one wait, which saves many events.
_ALL_GATHERS = (
    "distributed.distributed_data_parallel:DistributedDataParallel.start_param_sync",
    "optimizer.distrib_optimizer:DistributedOptimizer.start_param_sync_for_bucket_group_subset",
)

SWAPS = (
    *(late(f"megatron.core.{name}", _as_one_wait) for name in _ALL_GATHERS),
    _wait_in("Work.wait"),
    _wait_in("ProcessGroup.broadcast", rare=True),  # how a batch reaches its tensor group
    *(_wait_in(f"ProcessGroup.{name}", optional=True) for name in _COLLECTIVES),
    Swap(
        "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup.start_param_sync",
        _start_param_sync,
        provides="waits for parameter gathers",
    ),
)
