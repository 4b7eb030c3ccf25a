"""Reports the parts of a step to `phases`. Every wrapper passes its arguments through."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.step import phases

type Function = Callable[..., Any]

TRAINING = "megatron.training.training"
_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
_COMBINED = "megatron.core.pipeline_parallel.combined_1f1b"
_RERUN = "megatron.core.rerun_state_machine"

_training = False


def listening(make: Callable[[Any], contextlib.AbstractContextManager[Any]]) -> Swap:
    """A swap that holds `make(args)` open around Megatron's training loop, and that adds what it
    yields (a `Listener`, or None) to the listeners for that long."""

    def replace(original: Function, module: ModuleType) -> Function:
        @functools.wraps(original)
        def train(*args: Any, **kwargs: Any) -> Any:
            with make(module.get_args()) as listener, contextlib.ExitStack() as undo:
                if listener is not None:
                    phases.listeners.append(listener)
                    undo.callback(phases.listeners.remove, listener)
                return original(*args, **kwargs)

        return train

    return Swap(f"{TRAINING}:train", replace, needs=("get_args",))


def _phase(target: str, phase: Phase, optional: bool = False) -> Swap:
    def replace(original: Function, module: ModuleType) -> Function:
        @functools.wraps(original)
        def in_phase(*args: Any, **kwargs: Any) -> Any:
            return phases.run(phase, original, *args, **kwargs)

        return in_phase

    return Swap(target, replace, optional=optional)


# An iteration is the body of a loop, not a function. It begins at the first call that the body
# makes once the profilers are started, and ends after the last.


def _train(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def train(*args: Any, **kwargs: Any) -> Any:
        global _training
        _training, phases.step = True, module.get_args().iteration
        try:
            return original(*args, **kwargs)
        finally:
            _training = False
            phases.leave(Phase.ITERATION)

    return train


def _begin_iteration(step: int) -> None:
    phases.leave(Phase.ITERATION)
    phases.step = step
    phases.enter(Phase.ITERATION)


def _first_call(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def maybe_finalize_async_save(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("blocking", True):  # the loop is over
            phases.leave(Phase.ITERATION)
        elif _training and not phases.stack:
            _begin_iteration(phases.step + 1)
        return original(*args, **kwargs)

    return maybe_finalize_async_save


def _last_call(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def ends_iteration(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            phases.leave(Phase.ITERATION)

    return ends_iteration


@contextlib.contextmanager
def _optimizer_phase(optimizer: Any) -> Iterator[None]:
    """On the instance, which covers any optimizer class and upstream's CUDA-graph wrapper."""
    own = vars(optimizer).get("step")
    optimizer.step = functools.partial(phases.run, Phase.OPTIMIZER, optimizer.step)
    try:
        yield
    finally:
        del optimizer.step
        if own is not None:
            optimizer.step = own


def _train_step(original: Function, module: ModuleType) -> Function:
    position = list(inspect.signature(original).parameters).index("optimizer")

    @functools.wraps(original)
    def train_step(*args: Any, **kwargs: Any) -> Any:
        if _training:
            step = module.get_args().curr_iteration + 1
            if step != phases.step or not phases.stack:  # a fork whose loop has other calls
                _begin_iteration(step)
        optimizer = args[position] if position < len(args) else kwargs["optimizer"]
        with _optimizer_phase(optimizer):
            return phases.run(Phase.TRAIN_STEP, original, *args, **kwargs)

    return train_step


def _gate(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def should_run_forward_backward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.state is module.RerunState.NOT_RUNNING_YET:  # the call that opens the step
            return original(self, *args, **kwargs)
        return phases.run(Phase.GATE, original, self, *args, **kwargs)

    return should_run_forward_backward


PATCH = Patch(
    name="phases",
    reason="Marks the parts of a step for NVTX, the step record, the profiler and the audit.",
    swaps=(
        Swap(f"{TRAINING}:train", _train, needs=("get_args",)),
        Swap(f"{TRAINING}:train_step", _train_step, parameters=("optimizer",)),
        Swap(f"{TRAINING}:maybe_finalize_async_save", _first_call, optional=True, aliases=False),
        Swap(f"{TRAINING}:checkpoint_and_decide_exit", _last_call, optional=True),
        Swap(f"{TRAINING}:dummy_train_step", _last_call, optional=True),
        _phase(f"{TRAINING}:training_log", Phase.LOGGING),
        _phase(f"{TRAINING}:evaluate", Phase.EVALUATION),
        _phase(f"{TRAINING}:save_checkpoint_and_time", Phase.CHECKPOINT),
        _phase("megatron.training.checkpointing:save_checkpoint", Phase.CHECKPOINT),
        _phase(f"{_SCHEDULES}:forward_step", Phase.FORWARD),
        _phase(f"{_SCHEDULES}:backward_step", Phase.BACKWARD),
        # --overlap-moe-expert-parallel-comm interleaves the two, layer by layer.
        _phase(f"{_COMBINED}:combined_forward_backward_step", Phase.FORWARD, optional=True),
        _phase(
            "megatron.core.distributed.finalize_model_grads:finalize_model_grads", Phase.GRAD_SYNC
        ),
        _phase(f"{_RERUN}:RerunDataIterator.__next__", Phase.DATA),
        Swap(f"{_RERUN}:RerunStateMachine.should_run_forward_backward", _gate, ("RerunState",)),
    ),
)
