"""NaN and Inf checks that do not stop the host.

Upstream reads the device twice for each microbatch's loss and twice for each gradient bucket,
just before the bucket's collective is launched. We queue a copy of each value, and test them all
in the one all-reduce and read that the step has anyway: the gate before the optimizer.

Only if that finds something are the queued checks replayed, in order, through upstream's own
`validate_result`. So its decisions, messages, tracker lines and exit codes stay its own.

Checks are put off only in a loop that we know to have the gate before its update, and only where
no code of the user's could catch what they raise. Any other check is made on the spot.

Three things are stronger than upstream. A process's first step is checked. A NaN stops the job
even if a check that is not fatal failed too. And with `--rerun-mode disabled` every rank stops at
the gate, where upstream leaves the others waiting in a collective.
"""

import functools
import threading
from types import ModuleType
from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job.step import callers
from megatron.hotpath.job.step.check_queue import FINITE_TESTS, CheckQueue, queue_of, ranks_where

_MACHINE = "megatron.core.rerun_state_machine:RerunStateMachine"


def _is_fatal(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get("fatal", args[2] if len(args) > 2 else True))


def _is_non_finite(result: Any) -> bool:
    return isinstance(result, torch.Tensor | float) and not torch.as_tensor(result).isfinite().all()


def _missing_no_nan(original: Function, module: ModuleType) -> Function:
    """Once a check has failed, upstream makes no other in that step or its rerun. And if that one
    was not fatal, it lets all ranks update. So from then on we look for non-finite values too."""
    calm = (module.RerunState.INITIAL_RUN, module.RerunState.NOT_RUNNING_YET)

    def validate(
        self: Any, result: Any, rejection_func: Function, message: str, *args: Any, **kwargs: Any
    ) -> None:
        original(self, result, rejection_func, message, *args, **kwargs)
        if (
            self.mode is not module.RerunMode.DISABLED
            and (self.rerun_requested or self.state not in calm)
            and _is_fatal(args, kwargs)
            and _is_non_finite(result)
            and rejection_func(result)
        ):
            queue_of(self).non_finite = message

    return validate


def _validate(original: Function, module: ModuleType) -> Function:
    initial_run = module.RerunState.INITIAL_RUN
    validating, disabled = module.RerunMode.VALIDATE_RESULTS, module.RerunMode.DISABLED
    on_the_spot = _missing_no_nan(original, module)

    @functools.wraps(original)
    def validate_result(
        self: Any, result: Any, rejection_func: Function, message: str, *args: Any, **kwargs: Any
    ) -> None:
        # A check that was queued during a graph's capture would be lost to every replay.
        if getattr(result, "is_cuda", False) and torch.cuda.is_current_stream_capturing():
            return original(self, result, rejection_func, message, *args, **kwargs)
        mode = self.mode
        if self.state is not initial_run or (mode is not validating and mode is not disabled):
            # Evaluation and reruns have no gate of ours.
            return on_the_spot(self, result, rejection_func, message, *args, **kwargs)
        queue = queue_of(self)
        check = (on_the_spot, rejection_func, message, args, kwargs)
        can_wait = rejection_func in FINITE_TESTS and isinstance(result, torch.Tensor)

        if mode is validating and not self.first_iteration_complete:
            original(self, result, rejection_func, message, *args, **kwargs)  # only counts it
            if can_wait and _is_fatal(args, kwargs):
                caller = module.Caller(message, module.safe_get_rank())
                queue.add(result, check, module.Call(caller, self.validation_counts[caller]))
        elif why := _why_not_later(queue, raises=mode is disabled):
            queue.replay(self)
            with callers.waiting(f"This check is made on the spot, because {why}."):
                on_the_spot(self, result, rejection_func, message, *args, **kwargs)
        elif mode is disabled:
            queue.add(result, check, None, copy=can_wait)
            if not can_wait:
                queue.replay(self)
        elif can_wait and self.logged_sdc_enabled and not self.error_injector.should_inject_errors:
            queue.add(result, check, self._get_validation_call_info(message))
        else:
            # Upstream skips every check after a failed one, and the spike check has state.
            queue.replay(self)
            on_the_spot(self, result, rejection_func, message, *args, **kwargs)

    return validate_result


def _why_not_later(queue: CheckQueue, raises: bool) -> str:
    if queue.opened_by not in callers.steps:
        return f"{queue.opened_by} may update the weights before the gate"
    catcher = raises and callers.catcher(queue.thread)
    return f"{catcher} may catch its error" if catcher else ""


def _stop_if_non_finite(machine: Any, module: ModuleType) -> None:
    """After a rerun that upstream would follow with an update."""
    seen = queue_of(machine).non_finite
    if failed := ranks_where(seen is not None):
        text = f"Stopping before the update: a value was not finite on rank {failed[0]}"
        text += f" (here: {seen})" if seen else ""
        if machine.mode is module.RerunMode.REPORT_DETERMINISM_STATS:  # it has no exit check
            raise RuntimeError(text)
        module.logger.error(text)
        machine.state = module.RerunState.RERUNNING_IN_PLACE  # the exit check then gives code 17


def _gate(original: Function, module: ModuleType) -> Function:
    states, modes = module.RerunState, module.RerunMode

    @functools.wraps(original)
    def should_run_forward_backward(self: Any, *args: Any, **kwargs: Any) -> bool:
        queue = queue_of(self)
        if self.state is states.NOT_RUNNING_YET:
            queue.open(callers.nearest(), threading.get_ident())
            return original(self, *args, **kwargs)
        if self.state is not states.INITIAL_RUN:
            again = original(self, *args, **kwargs)
            if self.state is states.NOT_RUNNING_YET:
                _stop_if_non_finite(self, module)
            return again
        if self.mode is modes.REPORT_DETERMINISM_STATS or (
            self.mode is modes.DISABLED and queue.opened_by not in callers.steps
        ):
            return original(self, *args, **kwargs)
        if queue.all_ranks_clear(alarmed=self.mode is not modes.DISABLED and self.rerun_requested):
            queue.cleared = True
            try:
                return original(self, *args, **kwargs)
            finally:
                queue.cleared = False

        # Every rank is here, whichever saw the value, so their collectives match.
        queue.replay(self)
        if self.mode is modes.DISABLED:
            error, queue.error = queue.error, None
            if failed := ranks_where(error is not None):
                self.state = states.NOT_RUNNING_YET
                raise error or RuntimeError(
                    f"Stopping before the update: a check failed on rank {failed[0]}"
                )
        elif not self.first_iteration_complete and (failed := ranks_where(self.rerun_requested)):
            # A rerun could lead to a checkpoint, which Megatron cannot write before an update.
            module.logger.error(
                f"A check failed on rank {failed[0]} in this process's first step. "
                "Stopping before the update."
            )
            self.state = states.RERUNNING_IN_PLACE  # at the exit check, this means exit code 17
            return False
        return original(self, *args, **kwargs)

    return should_run_forward_backward


def _reduce_any(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def _reduce_any(self: Any, value: Any) -> Any:
        return False if queue_of(self).cleared and value is False else original(self, value)

    return _reduce_any


def _bucket_checks(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def check_grads(*args: Any, **kwargs: Any) -> Any:
        # Its norms are made for the checks alone, so the queue need not copy them.
        with queue_of(module.get_rerun_state_machine()).given_copies():
            return original(*args, **kwargs)

    return check_grads


def _exit_check(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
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
        ),
        Swap(
            f"{_MACHINE}.should_run_forward_backward",
            _gate,
            needs=("logger", "safe_get_rank", "Call", "Caller"),
        ),
        Swap(f"{_MACHINE}._reduce_any", _reduce_any, parameters=("value",)),
        Swap(f"{_MACHINE}.should_checkpoint_and_exit", _exit_check),
        Swap(
            "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup.check_grads",
            _bucket_checks,
            needs=("get_rerun_state_machine",),
            optional=True,
        ),
    ),
)
