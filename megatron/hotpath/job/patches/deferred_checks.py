"""NaN and Inf checks that do not stop the host.

Upstream reads the device twice for each microbatch's loss and twice for each gradient bucket,
just before the bucket's collective is launched. We queue a copy of each value, and test them all
in the one all-reduce and read that the step has anyway: the gate before the optimizer.

Only if that finds something are the queued checks replayed, in order, through upstream's own
`validate_result`. So its decisions, messages, tracker lines and exit codes stay its own.

Two things are stronger than upstream. A process's first step is checked. And with
`--rerun-mode disabled` every rank stops at the gate, where upstream leaves the others waiting in
a collective.
"""

import functools
from types import ModuleType
from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job.step.check_queue import FINITE_TESTS, CheckQueue, ranks_where

_MACHINE = "megatron.core.rerun_state_machine:RerunStateMachine"


def _queue(machine: Any) -> CheckQueue:
    try:
        return machine._hotpath_checks
    except AttributeError:
        return vars(machine).setdefault("_hotpath_checks", CheckQueue())


def _validate(original: Function, module: ModuleType) -> Function:
    initial_run = module.RerunState.INITIAL_RUN
    validating, disabled = module.RerunMode.VALIDATE_RESULTS, module.RerunMode.DISABLED

    @functools.wraps(original)
    def validate_result(
        self: Any, result: Any, rejection_func: Function, message: str, *args: Any, **kwargs: Any
    ) -> None:
        mode = self.mode
        # Evaluation and reruns have no gate of ours, and are checked on the spot.
        # From Core 0.21, upstream collects the checks made during a CUDA graph's capture, and
        # makes them again after each replay. Those are the ones that we queue.
        if (
            self.state is not initial_run
            or (mode is not validating and mode is not disabled)
            or getattr(self, "_captured_validation_calls", None) is not None
        ):
            return original(self, result, rejection_func, message, *args, **kwargs)
        queue = _queue(self)
        check = (original, rejection_func, message, args, kwargs)
        can_wait = rejection_func in FINITE_TESTS and isinstance(result, torch.Tensor)

        if mode is disabled:
            queue.add(result, check, None, copy=can_wait)
            if not can_wait:
                queue.replay(self)
        elif not self.first_iteration_complete:
            original(self, result, rejection_func, message, *args, **kwargs)  # only counts it
            if can_wait and kwargs.get("fatal", args[2] if len(args) > 2 else True):
                caller = module.Caller(message, module.safe_get_rank())
                queue.add(result, check, module.Call(caller, self.validation_counts[caller]))
        elif can_wait and self.logged_sdc_enabled and not self.error_injector.should_inject_errors:
            queue.add(result, check, self._get_validation_call_info(message))
        else:
            # Upstream skips every check after a failed one, and the spike check has state.
            queue.replay(self)
            original(self, result, rejection_func, message, *args, **kwargs)

    return validate_result


def _gate(original: Function, module: ModuleType) -> Function:
    states, modes = module.RerunState, module.RerunMode

    @functools.wraps(original)
    def should_run_forward_backward(self: Any, *args: Any, **kwargs: Any) -> bool:
        if self.state is not states.INITIAL_RUN or self.mode is modes.REPORT_DETERMINISM_STATS:
            return original(self, *args, **kwargs)
        queue = _queue(self)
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
        return False if _queue(self).cleared and value is False else original(self, value)

    return _reduce_any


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
    ),
)
