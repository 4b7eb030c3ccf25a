"""No wait for `--exit-duration-in-mins` until the time is nearly up.

With that flag, upstream asks all ranks after every step whether time is up, and waits for the
answer. We ask whether it is *nearly* up, and read the answer at the next gate. From then on
upstream's own check runs and decides, so the job stops at the same step. (A step that suddenly
takes longer than the margin makes it stop one step later.)
"""

import functools
import time
from types import ModuleType
from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job.hosts.common import loop
from megatron.hotpath.job.hosts.host import Host
from megatron.hotpath.job.step import late

_SETTING = "exit_duration_in_mins"
_MARGIN_SECONDS = 60  # on top of twice the longest step so far

_evaluated = False  # since the last check
_hidden: list[tuple[Any, float]] = []  # who held the limit, while upstream is kept from seeing it


def _reveal() -> None:
    while _hidden:
        holder, minutes = _hidden.pop()
        setattr(holder, _SETTING, minutes)


def _note_evaluation() -> None:
    # If time runs out in there, upstream leaves the model in evaluation mode, and counts on its
    # next check to end the job.
    global _evaluated
    _evaluated = True


def _decide(original: Function, module: ModuleType) -> Function:
    nearly_up: late.Late | None = None
    previous = longest = 0.0

    @functools.wraps(original)
    def checkpoint_and_decide_exit(*args: Any, **kwargs: Any) -> Any:
        global _evaluated
        nonlocal nearly_up, previous, longest
        holders = host.holders("train") if (host := loop.running) else []
        limits = [(each, minutes) for each in holders if (minutes := getattr(each, _SETTING, None))]
        if not (host and limits):
            return original(*args, **kwargs)
        far_off = not _evaluated and nearly_up is not None and not nearly_up
        _evaluated = False

        now = time.time()
        longest, previous = max(longest, now - (previous or now)), now
        left = host.start_time() + 60 * min(minutes for _, minutes in limits) - now
        vote = late.on_device(left < _MARGIN_SECONDS + 2 * longest, torch.int32)
        torch.distributed.all_reduce(vote, torch.distributed.ReduceOp.MAX)
        nearly_up = late.Late(vote)

        if far_off:
            _hidden.extend(limits)
            for holder, _ in limits:
                setattr(holder, _SETTING, None)
        try:
            return original(*args, **kwargs)
        finally:
            _reveal()

    return checkpoint_and_decide_exit


def swaps(host: Host) -> tuple[Swap, ...]:
    return (
        loop.around_training(host),
        Swap(host.functions.decide_exit, _decide, needs=host.clock_names),
        loop.calling_first(host.functions.save_and_time, _reveal),  # checkpoints hold the settings
        loop.calling_first(host.functions.evaluate, _note_evaluation),
    )


PATCH = Patch(
    name="time-limit",
    reason="With --exit-duration-in-mins every step ends in a wait for all ranks' clocks.",
    swaps=(),
)
