"""Reports a training loop's own phases, and numbers its steps.

An iteration is the body of a loop, not a function. It begins at the first call that the body makes,
and ends after the last.
"""

import contextlib
import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from megatron.hotpath.base.wrapping import Function, argument, shadowed
from megatron.hotpath.engine import Swap
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.hosts.common import banner, first_steps, loop
from megatron.hotpath.job.hosts.host import Host
from megatron.hotpath.job.patches.step_phases import marking
from megatron.hotpath.job.step import phases, stacks

stacks.leave_out(__file__)

_last_trained = 0  # the number of the last step that reached train_step


@contextlib.contextmanager
def _training(host: Host) -> Iterator[None]:
    global _last_trained
    phases.step = _last_trained = host.steps_done()
    try:
        with first_steps.watching(host):
            yield
    finally:
        phases.leave(Phase.ITERATION)


def _begin_iteration(step: int) -> None:
    phases.leave(Phase.ITERATION)
    phases.step = step
    phases.enter(Phase.ITERATION)


def _first_call(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def begins_iteration(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("blocking"):  # Megatron-LM makes the same call once more, after its loop
            phases.leave(Phase.ITERATION)
        elif loop.running and not phases.stack:
            _begin_iteration(phases.step + 1)
        return original(*args, **kwargs)

    return begins_iteration


def _last_call(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def ends_iteration(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            phases.leave(Phase.ITERATION)

    return ends_iteration


def _number_the_step(host: Host) -> None:
    global _last_trained
    step = host.step_under_way()
    again = phases.step == _last_trained and phases.stack  # a script that retries train_step
    if step <= _last_trained and not again:
        banner.fault("phases", f"{host.name}'s step number does not advance, so hotpath counts")
        step = max(phases.step, _last_trained + 1)
    if step != phases.step or not phases.stack:  # a fork whose loop has other calls
        _begin_iteration(step)
    _last_trained = step


def _train_step(original: Function, module: ModuleType) -> Function:
    pick_optimizer = argument(original, "optimizer")

    @functools.wraps(original)
    def train_step(*args: Any, **kwargs: Any) -> Any:
        if host := loop.running:
            _number_the_step(host)
        # On the instance, which covers any optimizer class and upstream's CUDA-graph wrapper.
        optimizer = pick_optimizer(args, kwargs)
        update = functools.partial(phases.run, Phase.OPTIMIZER, optimizer.step)
        with shadowed(optimizer, "step", update):
            return phases.run(Phase.TRAIN_STEP, original, *args, **kwargs)

    return train_step


def swaps(host: Host) -> tuple[Swap, ...]:
    named = host.functions
    return (
        loop.around_training(host, _training),
        Swap(named.train_step, _train_step, parameters=("optimizer",)),
        Swap(named.begin_iteration, _first_call, provides="the start of a step", aliases=False),
        Swap(named.decide_exit, _last_call, provides="the end of a step"),
        Swap(named.skipped_step, _last_call, provides="the end of a skipped step"),
        marking(named.log, Phase.LOGGING),
        marking(named.evaluate, Phase.EVALUATION),
        marking(named.save_and_time, Phase.CHECKPOINT),
        marking(named.save, Phase.CHECKPOINT),
    )
