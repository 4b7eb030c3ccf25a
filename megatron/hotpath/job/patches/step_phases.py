"""Reports to `phases` the parts of a step that are Megatron Core's. The hosts add their loops'."""

import functools
from types import ModuleType
from typing import Any

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.step import phases, stacks

stacks.leave_out(__file__)

_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
_COMBINED = "megatron.core.pipeline_parallel.combined_1f1b"
_FINALIZE = "megatron.core.distributed.finalize_model_grads"
_RERUN = "megatron.core.rerun_state_machine"


def marking(target: str, phase: Phase, provides: str = "") -> Swap:
    def replace(original: Function, module: ModuleType) -> Function:
        @functools.wraps(original)
        def in_phase(*args: Any, **kwargs: Any) -> Any:
            return phases.run(phase, original, *args, **kwargs)

        return in_phase

    return Swap(target, replace, provides=provides)


def _gate(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def should_run_forward_backward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.state is module.RerunState.NOT_RUNNING_YET:  # the call that opens the step
            return original(self, *args, **kwargs)
        return phases.run(Phase.GATE, original, self, *args, **kwargs)

    return should_run_forward_backward


def _whole_graph(original: Function, module: ModuleType) -> Function:
    """A replay runs no Python in which to tell forward from backward."""

    @functools.wraps(original)
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("forward_only") or self.cuda_graph["training"] is None:
            return original(self, *args, **kwargs)
        phases.microbatches = kwargs.get("num_microbatches", 1)
        try:
            return phases.run(Phase.FORWARD, original, self, *args, **kwargs)
        finally:
            phases.microbatches = 0

    return __call__


PATCH = Patch(
    name="phases",
    reason="Marks the parts of a step for NVTX, the step record, the profiler and the audit.",
    swaps=(
        marking(f"{_SCHEDULES}:forward_step", Phase.FORWARD),
        marking(f"{_SCHEDULES}:backward_step", Phase.BACKWARD),
        # --overlap-moe-expert-parallel-comm interleaves the two, layer by layer.
        marking(
            f"{_COMBINED}:combined_forward_backward_step",
            Phase.FORWARD,
            provides="phases in the schedule that overlaps experts",
        ),
        Swap(
            "megatron.core.full_cuda_graph:FullCudaGraphWrapper.__call__",
            _whole_graph,
            needs=("FullCudaGraphWrapper.cuda_graph",),
            provides="phases in a CUDA graph of the whole iteration",
        ),
        marking(f"{_FINALIZE}:finalize_model_grads", Phase.GRAD_SYNC),
        marking(f"{_RERUN}:RerunDataIterator.__next__", Phase.DATA),
        Swap(f"{_RERUN}:RerunStateMachine.should_run_forward_backward", _gate, ("RerunState",)),
    ),
)
