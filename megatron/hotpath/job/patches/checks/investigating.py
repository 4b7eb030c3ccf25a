"""Lets the `nan-origin` patch look at a step whose check has failed, and at its rerun.

The gate calls these functions on all ranks together, and only after a check has failed. Where
Megatron would not run the step again, the job stops as it would have, but one rerun later.
"""

from collections.abc import Callable
from typing import Any

from megatron.hotpath.engine import Call
from megatron.hotpath.job.step import check_queue
from megatron.hotpath.job.step.check_queue import (
    Rejection,
    Rerun,
    is_non_finite,
    queue_of,
    ranks_where,
)


def _rejection(machine: Any) -> Rejection | None:
    """Return the check that failed on this rank, unless its value was finite, as a spike's is."""
    if rejected := queue_of(machine).rejected:
        return Rejection(rejected[0]) if is_non_finite(rejected[1]) else None
    failed = machine.failed_validation_call
    if machine.rerun_requested and failed and is_non_finite(machine.initial_result):
        return Rejection(failed.caller.message, failed.sequence)
    return None


def _iterators(call: Call) -> list[Any]:
    given = call.arguments.get("data_iterator")
    return [each for each in (given if isinstance(given, list) else [given]) if each is not None]


def begin(call: Call, rerun: Rerun) -> bool:
    """Begin an investigation if any rank saw a NaN or an Inf. Return whether it wants a rerun."""
    machine, investigator = call.args[0], check_queue.investigator
    if investigator is None or not ranks_where((rejection := _rejection(machine)) is not None):
        return False
    queue_of(machine).investigating = investigator
    return investigator.begin(rejection, _iterators(call), rerun)


def rerun_then_stop(call: Call, rerun: Rerun, stop: Callable[[], None]) -> bool:
    """Return whether to run the step again. Call `stop` after that rerun, or else now."""
    machine = call.args[0]
    if not begin(call, rerun):
        finish(machine, stops=True)
        stop()
        return False
    if rerun is Rerun.OFFERED:
        machine._restore_state()
        for iterator in _iterators(call):
            iterator.rewind()
    machine.state = call.module.RerunState.RERUNNING_IN_PLACE
    queue_of(machine).stop_after_rerun = stop
    return True


def after_the_rerun(machine: Any) -> None:
    """Give the verdict on a value that stops the job, and that Megatron would let pass."""
    queue = queue_of(machine)
    if queue.investigating is None and (investigator := check_queue.investigator):
        queue.investigating = investigator
        investigator.begin(
            Rejection(queue.non_finite) if queue.non_finite else None, [], Rerun.OVER
        )
    finish(machine, stops=True)


def finish(machine: Any, *, stops: bool) -> None:
    queue = queue_of(machine)
    investigator, queue.investigating = queue.investigating, None
    if investigator:
        investigator.finish(repeated=queue.failed_again, stops=stops)
