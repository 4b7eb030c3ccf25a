"""The `phases` patch: reports the parts of a step to `step/phases.py`, and numbers the steps.

Forward, backward and the like are functions of Megatron Core, so they are marked under any loop. An
iteration is the body of a loop, not a function, so each loop names the body's first and last call.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from megatron.hotpath.base.wrapping import Function, shadowed
from megatron.hotpath.engine import Call, Patch, Swap, banner
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.loops import Loop, core_gaps, core_steps, first_steps, for_each_loop
from megatron.hotpath.job.step import phases, stacks

stacks.declare(__file__, stacks.Role.HIDDEN)

_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
_COMBINED = "megatron.core.pipeline_parallel.combined_1f1b"
_FINALIZE = "megatron.core.distributed.finalize_model_grads"
_RERUN = "megatron.core.rerun_state_machine"
_LOOP_PHASES = {
    "log": Phase.LOGGING,
    "evaluate": Phase.EVALUATION,
    "save_and_time": Phase.CHECKPOINT,
    "save": Phase.CHECKPOINT,
}

# Each is called with every batch that the loop's data iterator returns, and must not raise.
batch_observers: list[Callable[[Any], None]] = []

_last_trained = 0  # the number of the last step that reached train_step


class _During:
    """Opens a phase for a block, in a third of the calls that `phases.during` takes."""

    def __init__(self, phase: Phase) -> None:
        self._phase = phase

    def __enter__(self) -> None:
        try:
            phases.enter(self._phase)
        except BaseException:
            phases.leave(self._phase)
            raise

    def __exit__(self, *_error: object) -> None:
        phases.leave(self._phase)


class _ObservedFetch(_During):
    _phase = Phase.DATA

    def __init__(self, call: Call) -> None:
        self._call = call

    def __exit__(self, *error: object) -> None:
        phases.leave(self._phase)
        if error[0] is None:
            for observe in batch_observers:
                observe(self._call.result)


_DURING = {phase: _During(phase) for phase in Phase}


def _marking(target: str, phase: Phase, provides: str = "") -> Swap:
    """Mark a function of Core's. These run in every microbatch, where a hook would cost more."""

    def replace(original: Function) -> Function:
        def in_phase(*args: Any, **kwargs: Any) -> Any:
            if phase in phases.stack:
                return original(*args, **kwargs)
            try:
                phases.enter(phase)
                return original(*args, **kwargs)
            finally:
                phases.leave(phase)

        return in_phase

    return Swap(target, replace, provides=provides)


def _fetching(call: Call) -> AbstractContextManager[None] | None:
    if Phase.DATA in phases.stack:
        return None
    return _ObservedFetch(call) if batch_observers else _DURING[Phase.DATA]


def _gate(call: Call) -> AbstractContextManager[None] | None:
    opens_the_step = call.args[0].state is call.module.RerunState.NOT_RUNNING_YET
    return None if opens_the_step or Phase.GATE in phases.stack else _DURING[Phase.GATE]


@contextlib.contextmanager
def _whole_graph(call: Call) -> Iterator[None]:
    """Mark a graph's replay as one forward pass, since it runs no Python that could mark more."""
    if call.kwargs.get("forward_only") or call.args[0].cuda_graph["training"] is None:
        yield
        return
    phases.microbatches = call.kwargs.get("num_microbatches", 1)
    try:
        with phases.during(Phase.FORWARD):
            yield
    finally:
        phases.microbatches = 0


@contextlib.contextmanager
def _training(loop: Loop) -> Iterator[None]:
    global _last_trained
    phases.step = 0  # a loop that has no count of its own uses ours
    phases.step = _last_trained = loop.steps_done()
    try:
        with first_steps.checking(loop):
            yield
    finally:
        phases.leave(Phase.ITERATION)


def _begin_iteration(step: int) -> None:
    phases.leave(Phase.ITERATION)
    phases.step = step
    phases.enter(Phase.ITERATION)


def _step_begins(loop: Loop, call: Call) -> None:
    if loop.running and loop.is_after_last_step(call):
        phases.leave(Phase.ITERATION)
    elif loop.running and not phases.stack:
        _begin_iteration(phases.step + 1)


@contextlib.contextmanager
def _step_ends(loop: Loop, call: Call) -> Iterator[None]:
    try:
        yield
    finally:
        if loop.running:
            phases.leave(Phase.ITERATION)


def _number_the_step(loop: Loop) -> None:
    global _last_trained
    step = loop.step_under_way()
    retried = phases.step == _last_trained and phases.stack  # a script calls train_step again
    if step <= _last_trained and not retried:
        banner.fault("phases", f"{loop.name}'s step number does not advance, so hotpath counts")
        step = max(phases.step, _last_trained + 1)
    if step != phases.step or not phases.stack:  # a fork's loop has not called `step_begins`
        _begin_iteration(step)
    _last_trained = step


@contextlib.contextmanager
def _train_step(loop: Loop, call: Call) -> Iterator[None]:
    _number_the_step(loop)
    # Wrapping the instance covers any optimizer class, and upstream's CUDA-graph wrapper.
    optimizer = call.arguments.get("optimizer")
    marked: AbstractContextManager[None] = contextlib.nullcontext()
    if step := getattr(optimizer, "step", None):  # a step may only run forward and backward
        marked = shadowed(optimizer, "step", functools.partial(phases.run, Phase.OPTIMIZER, step))
    with marked, phases.during(Phase.TRAIN_STEP):
        yield
    # Both known loops return the losses, and then 1 if the update was skipped.
    skipped = call.result[1] if type(call.result) is tuple and call.result[1:] else 0
    loop.skipped_update = isinstance(skipped, int) and skipped == 1


def _train_step_in_its_loop(loop: Loop, call: Call) -> AbstractContextManager[None] | None:
    """Leave a `train_step` that a script calls from its own loop to core_steps.py."""
    return _train_step(loop, call) if loop.running else None


def _in_phase(phase: Phase, loop: Loop, call: Call) -> AbstractContextManager[None] | None:
    return None if phase in phases.stack else _DURING[phase]


def _loop_swaps(loop: Loop) -> Iterator[Swap]:
    """Yield the swaps for the functions that this loop names, innermost first."""
    named = loop.functions
    for role, phase in _LOOP_PHASES.items():
        if getattr(named, role):
            yield loop.hook(role, functools.partial(_in_phase, phase))
    if named.skipped_step:
        yield loop.hook("skipped_step", _step_ends, provides="the end of a skipped step")
    if named.train_step:
        yield loop.hook("train_step", _train_step_in_its_loop, parameters=("optimizer",))
    # If a fork has renamed these two, `train_step` can still begin and end the steps.
    end, start = ("the end of a step", "the start of a step") if named.train_step else ("", "")
    yield loop.hook("step_ends", _step_ends, provides=end)
    yield loop.hook("step_begins", _step_begins, provides=start, aliases=False)
    yield loop.while_training(_training)


PATCH = Patch(
    name="phases",
    reason="Marks the parts of a step for NVTX, the step record, the profiler and the audit.",
    swaps=(
        _marking(f"{_SCHEDULES}:forward_step", Phase.FORWARD),
        _marking(f"{_SCHEDULES}:backward_step", Phase.BACKWARD),
        # --overlap-moe-expert-parallel-comm interleaves the two, layer by layer.
        _marking(
            f"{_COMBINED}:combined_forward_backward_step",
            Phase.FORWARD,
            provides="phases in the schedule that overlaps experts",
        ),
        Swap(
            "megatron.core.full_cuda_graph:FullCudaGraphWrapper.__call__",
            hook=_whole_graph,
            needs=("FullCudaGraphWrapper.cuda_graph",),
            provides="phases in a CUDA graph of the whole iteration",
        ),
        _marking(f"{_FINALIZE}:finalize_model_grads", Phase.GRAD_SYNC),
        Swap(f"{_RERUN}:RerunDataIterator.__next__", hook=_fetching),
        Swap(
            f"{_RERUN}:RerunStateMachine.should_run_forward_backward",
            hook=_gate,
            needs=("RerunState",),
        ),
        *for_each_loop(_loop_swaps),
        *core_steps.SWAPS,
        *core_gaps.SWAPS,
    ),
    on_uninstall=core_steps.reset,
)
