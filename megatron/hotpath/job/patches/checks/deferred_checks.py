"""Defers the NaN and Inf checks to the gate, so that they do not stop the host.

Upstream reads the device twice for each microbatch's loss and twice for each gradient bucket,
just before the bucket's collective is launched. We queue a copy of each value, and test them all
in the one all-reduce and read that the step has anyway: the gate before the optimizer.

Only if that finds something are the queued checks replayed, in order, through upstream's own
`validate_result`. So its decisions, messages, tracker lines and exit codes stay its own.

Checks are deferred only in a loop that we know to have the gate before its update, and only where
no user code could catch what they raise. Any other check is made at once.

Three things are stronger than upstream. A process's first step stops before it puts a NaN into the
weights. A NaN stops the job even if a check that is not fatal failed too. And with `--rerun-mode
disabled` every rank stops at the gate, where upstream leaves the others waiting in a collective.
"""

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import ITSELF, Call, Patch, Swap
from megatron.hotpath.job.loops import LOOPS, Loop
from megatron.hotpath.job.patches.checks import graph_checks, investigating
from megatron.hotpath.job.step import frames, updates
from megatron.hotpath.job.step.check_queue import (
    FINITE_TESTS,
    CheckQueue,
    Rerun,
    is_non_finite,
    queue_of,
    ranks_where,
    stopped_for_another_rank,
)

_MACHINE = "megatron.core.rerun_state_machine:RerunStateMachine"

_loss_is_scaled = False  # if so, the optimizer skips an update whose gradients are not finite


@contextlib.contextmanager
def _training(loop: Loop) -> Iterator[None]:
    global _loss_is_scaled
    _loss_is_scaled = updates.scales_the_loss(loop.optimizer())
    try:
        yield
    finally:
        _loss_is_scaled = False


def _is_fatal(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get("fatal", args[2] if len(args) > 2 else True))


def _validate(original: Function, module: ModuleType) -> Function:
    initial_run, rerunning = module.RerunState.INITIAL_RUN, module.RerunState.RERUNNING_IN_PLACE
    not_running = module.RerunState.NOT_RUNNING_YET
    validating, disabled = module.RerunMode.VALIDATE_RESULTS, module.RerunMode.DISABLED

    def validate_result(
        self: Any, result: Any, rejection_func: Function, message: str, *args: Any, **kwargs: Any
    ) -> None:
        if graph_checks.may_capture and (captured := graph_checks.capturing()):
            return captured.add(self, result, (rejection_func, message, *args), kwargs)
        if self.state is not_running:  # as always in a loop that never opens a step
            return original(self, result, rejection_func, message, *args, **kwargs)
        # A check that was queued during another graph's capture would be lost to every replay.
        if getattr(result, "is_cuda", False) and torch.cuda.is_current_stream_capturing():
            return original(self, result, rejection_func, message, *args, **kwargs)
        mode = self.mode
        if self.state is not initial_run or (mode is not validating and mode is not disabled):
            if self.state is rerunning and queue_of(self).stop_after_rerun:
                # Megatron did not ask for this rerun, so it must log and decide nothing.
                if rejection_func in FINITE_TESTS and is_non_finite(result):
                    queue_of(self).failed_again = True
                return
            # Evaluation and reruns have no gate of ours.
            original(self, result, rejection_func, message, *args, **kwargs)
            # After a failed check, upstream makes no other in that step or its rerun. If that check
            # was not fatal, all ranks then update with the rerun's gradients, so we test those.
            if (
                mode is not disabled
                and self.state is not initial_run
                and _is_fatal(args, kwargs)
                and is_non_finite(result)
                and rejection_func(result)
            ):
                queue_of(self).failed_again = True
                if not _loss_is_scaled:  # keep the first: a bad loss spoils the gradients too
                    queue_of(self).non_finite = queue_of(self).non_finite or message
            return
        queue = queue_of(self)
        check = (original, rejection_func, message, args, kwargs)
        can_wait = rejection_func in FINITE_TESTS and isinstance(result, torch.Tensor)

        if mode is validating and not self.first_iteration_complete:
            original(self, result, rejection_func, message, *args, **kwargs)  # only counts it
            if can_wait and _is_fatal(args, kwargs) and not _loss_is_scaled:
                caller = module.Caller(message, module.safe_get_rank())
                # Stock survives a bad value in its first step, unless it is in the gradients.
                add = queue.add if queue.of_gradients else queue.add_untested
                add(result, check, module.Call(caller, self.validation_counts[caller]))
        elif why := _why_not_deferred(queue, raises=mode is disabled):
            queue.replay(self)
            with frames.explaining_waits(f"This check is made on the spot, because {why}."):
                original(self, result, rejection_func, message, *args, **kwargs)
        elif mode is disabled:
            queue.add(result, check, None, copy=can_wait)
            if not can_wait:
                queue.replay(self)
        elif can_wait and self.logged_sdc_enabled and not self.error_injector.should_inject_errors:
            queue.add(result, check, self._get_validation_call_info(message))
        else:
            # Keep the order: upstream skips every check after a failed one, and the spike check
            # has state.
            queue.replay(self)
            original(self, result, rejection_func, message, *args, **kwargs)

    return validate_result


def _why_not_deferred(queue: CheckQueue, raises: bool) -> str:
    step, is_known = queue.opened_by
    if step not in frames.gated_steps or (raises and not is_known):
        return f"{step} may update the weights before the gate"
    catcher = raises and frames.user_code_that_may_catch(queue.thread)
    return f"{catcher} may catch its error" if catcher else ""


def _stop_if_non_finite(machine: Any, module: ModuleType) -> None:
    """Stop all ranks if one saw a NaN or Inf in a rerun, after which upstream would update."""
    seen = queue_of(machine).non_finite
    if failed := ranks_where(seen is not None):
        text = f"Stopping before the update: a value was not finite on rank {failed[0]}"
        text += f" (here: {seen})" if seen else ""
        investigating.after_the_rerun(machine)
        if machine.mode is module.RerunMode.REPORT_DETERMINISM_STATS:  # it has no exit check
            raise RuntimeError(text) if seen else stopped_for_another_rank(text)
        module.logger.error(text)
        machine.state = module.RerunState.RERUNNING_IN_PLACE  # the exit check then gives code 17


@contextlib.contextmanager
def _checking_the_rerun(machine: Any, module: ModuleType) -> Iterator[None]:
    yield
    if machine.state is module.RerunState.NOT_RUNNING_YET:
        _stop_if_non_finite(machine, module)
    investigating.finish(machine, stops=machine.state is not module.RerunState.NOT_RUNNING_YET)


def _gate(call: Call) -> AbstractContextManager[None] | None:
    """Test the queued checks. Megatron makes this call before a step's passes, and after them."""
    machine, module = call.args[0], call.module
    states, modes, queue = module.RerunState, module.RerunMode, queue_of(machine)
    if machine.state is states.NOT_RUNNING_YET:
        queue.open(frames.nearest_caller(), threading.get_ident())
        return None
    if machine.state is not states.INITIAL_RUN:
        if stop := queue.stop_after_rerun:
            queue.stop_after_rerun = None
            investigating.finish(machine, stops=True)
            stop()
            call.skip(False)
            return None
        if machine.state is states.WILL_RERUN_FROM_CHECKPOINT:
            investigating.begin(call, Rerun.RESUMED)
            return None
        return _checking_the_rerun(machine, module)
    reruns = machine.mode is not modes.DISABLED
    if machine.mode is modes.REPORT_DETERMINISM_STATS or not (
        reruns or queue.opened_by.name in frames.gated_steps
    ):
        return None
    if queue.all_ranks_clear(alarmed=reruns and machine.rerun_requested):
        return _skipping_upstreams_vote(queue)

    # Every rank gets here, whichever saw the value, so their collectives match.
    queue.replay(machine)
    if not reruns:
        error, queue.error = queue.error, None
        if failed := ranks_where(error is not None):
            error = error or stopped_for_another_rank(
                f"Stopping before the update: a check failed on rank {failed[0]}"
            )
            stop = functools.partial(_raise, machine, states, error)
            call.skip(investigating.rerun_then_stop(call, Rerun.OURS, stop))
    elif not machine.first_iteration_complete and (failed := ranks_where(machine.rerun_requested)):
        # A rerun could lead to a checkpoint, which Megatron cannot write before an update.
        module.logger.error(
            f"A check failed on rank {failed[0]} in this process's first step. "
            "Stopping before the update."
        )
        machine.state = states.RERUNNING_IN_PLACE  # at the exit check, this means exit code 17
        call.skip(investigating.rerun_then_stop(call, Rerun.OFFERED, lambda: None))
    else:
        investigating.begin(call, Rerun.MEGATRONS)
    return None


def _raise(machine: Any, states: Any, error: RuntimeError) -> None:
    machine.state = states.NOT_RUNNING_YET
    raise error


@contextlib.contextmanager
def _skipping_upstreams_vote(queue: CheckQueue) -> Iterator[None]:
    queue.cleared = True
    try:
        yield
    finally:
        queue.cleared = False


def _reduce_any(original: Function) -> Function:
    def _reduce_any(self: Any, value: Any) -> Any:
        return False if queue_of(self).cleared and value is False else original(self, value)

    return _reduce_any


def _bucket_checks(original: Function, module: ModuleType) -> Function:
    not_running = importlib.import_module(_MACHINE.partition(":")[0]).RerunState.NOT_RUNNING_YET

    def check_grads(*args: Any, **kwargs: Any) -> Any:
        machine = module.get_rerun_state_machine()
        if machine.state is not_running and not graph_checks.may_capture:
            return original(*args, **kwargs)
        # Upstream makes these norms for the checks alone, so the queue need not copy them.
        with queue_of(machine).given_copies(of_gradients=True):
            return original(*args, **kwargs)

    return check_grads


def _exit_check(original: Function, module: ModuleType) -> Function:
    def should_checkpoint_and_exit(self: Any) -> tuple[bool, bool, int]:
        first = not self.first_iteration_complete
        save, stop, code = original(self)
        # Core 0.16 would try to save in that state.
        return (
            save and not (first and self.state is module.RerunState.RERUNNING_IN_PLACE),
            stop,
            code,
        )

    return should_checkpoint_and_exit


PATCH = Patch(
    name="deferred-checks",
    reason="Each NaN and Inf check stops the host for the GPU, and the first step has none.",
    swaps=(
        Swap(
            f"{_MACHINE}.validate_result",
            _validate,
            needs=("RerunState", "RerunMode", "RerunStateMachine._get_validation_call_info"),
            parameters=("result", "rejection_func", "message", "fatal"),
            stands_for=(
                ITSELF,
                "RerunStateMachine._get_validation_call_info",
                "RerunErrorInjector.maybe_inject",
            ),
        ),
        Swap(
            f"{_MACHINE}.should_run_forward_backward",
            hook=_gate,
            needs=("logger", "safe_get_rank", "Call", "Caller"),
            stands_for=(ITSELF,),
        ),
        Swap(f"{_MACHINE}._reduce_any", _reduce_any, parameters=("value",), stands_for=(ITSELF,)),
        Swap(f"{_MACHINE}.should_checkpoint_and_exit", _exit_check, stands_for=(ITSELF,)),
        Swap(
            "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup.check_grads",
            _bucket_checks,
            needs=("get_rerun_state_machine",),
            optional=True,
            stands_for=(ITSELF,),
        ),
        *(loop.while_training(_training, provides="knowing of a loss scale") for loop in LOOPS),
    ),
    fixed_once_training=True,
)
