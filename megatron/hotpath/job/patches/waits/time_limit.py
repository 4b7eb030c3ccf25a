"""Skips the wait for `--exit-duration-in-mins` until the time is nearly up.

With that flag, upstream asks all ranks after every step whether time is up, and waits for the
answer. We skip that question if, at the gate, every rank had over a minute left, and only
Megatron's own code still to run in the step. After an evaluation or a save, upstream asks as usual.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from megatron.hotpath.engine import ITSELF, Call, Patch, Swap
from megatron.hotpath.job.loops import Loop, for_each_loop
from megatron.hotpath.job.step import gate

_SETTING = "exit_duration_in_mins"
_MARGIN_SECONDS = 60  # for the update and the log

_hidden: list[tuple[Any, float]] = []  # each config whose limit we have set to None, and the limit


def _restore_limits(*_: object) -> None:
    while _hidden:
        config, minutes = _hidden.pop()
        setattr(config, _SETTING, minutes)


def _note_evaluation(loop: Loop, call: Call) -> None:
    # If time runs out in an evaluation, upstream leaves the model in evaluation mode, and counts on
    # its next check to end the job.
    gate.ruled_out.discard(gate.Risk.TIME_LIMIT)


def _limits(loop: Loop) -> list[tuple[Any, float]]:
    configs = loop.configs("train")
    return [(each, minutes) for each in configs if (minutes := getattr(each, _SETTING, None))]


def _training(loop: Loop) -> contextlib.AbstractContextManager[None]:
    def may_run_out() -> bool:
        if not (limits := _limits(loop)):
            return False
        left = loop.start_time() + 60 * min(minutes for _, minutes in limits) - time.time()
        return left < _MARGIN_SECONDS or loop.runs_user_code_after_gate()

    return gate.testing_for(gate.Risk.TIME_LIMIT, may_run_out)


@contextlib.contextmanager
def _hiding_a_far_limit(loop: Loop, call: Call) -> Iterator[None]:
    if gate.Risk.TIME_LIMIT in gate.ruled_out and loop.running:
        _hidden.extend(_limits(loop))
        for config, _ in _hidden:
            setattr(config, _SETTING, None)
    try:
        yield
    finally:
        _restore_limits()


def _loop_swaps(loop: Loop) -> tuple[Swap, ...]:
    return (
        loop.hook("decide_exit", _hiding_a_far_limit, needs=loop.clock_names, stands_for=(ITSELF,)),
        loop.hook("save_and_time", _restore_limits),  # a checkpoint holds the settings
        loop.hook("evaluate", _note_evaluation),
        loop.while_training(_training, trusts=loop.functions.after_step),
    )


PATCH = Patch(
    name="time-limit",
    reason="With --exit-duration-in-mins every step ends in a wait for all ranks' clocks.",
    swaps=for_each_loop(_loop_swaps),
    requires=("deferred-checks",),
)
