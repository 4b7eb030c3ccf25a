"""No wait for `--exit-duration-in-mins` until the time is nearly up.

With that flag, upstream asks all ranks after every step whether time is up, and waits for the
answer. We ask whether it is *nearly* up, and read the answer at the next gate. From then on
upstream's own check runs and decides, so the job stops at the same step. (A step that suddenly
takes longer than the margin makes it stop one step later.)
"""

import functools
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job.step import late

type Function = Callable[..., Any]

_TRAINING = "megatron.training.training"
_MARGIN_SECONDS = 60  # on top of twice the longest step so far

_evaluated = False  # since the last check
_hidden: list[float] = []  # the limit, while upstream is kept from seeing it


def _reveal(args: Any) -> None:
    if _hidden:
        args.exit_duration_in_mins = _hidden.pop()


def _decide(original: Function, module: ModuleType) -> Function:
    nearly_up: late.Late | None = None
    previous = longest = 0.0

    @functools.wraps(original)
    def checkpoint_and_decide_exit(*rest: Any, **kwargs: Any) -> Any:
        global _evaluated
        nonlocal nearly_up, previous, longest
        args = module.get_args()
        if not args.exit_duration_in_mins:
            return original(*rest, **kwargs)
        far_off = not _evaluated and nearly_up is not None and not nearly_up
        _evaluated = False

        now = time.time()
        longest, previous = max(longest, now - (previous or now)), now
        left = module._TRAIN_START_TIME + args.exit_duration_in_mins * 60 - now
        vote = late.on_device(left < _MARGIN_SECONDS + 2 * longest, torch.int32)
        torch.distributed.all_reduce(vote, torch.distributed.ReduceOp.MAX)
        nearly_up = late.Late(vote)

        if far_off:
            _hidden.append(args.exit_duration_in_mins)
            args.exit_duration_in_mins = None
        try:
            return original(*rest, **kwargs)
        finally:
            _reveal(args)

    return checkpoint_and_decide_exit


def _evaluate(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        # If time runs out in here, upstream leaves the model in evaluation mode, and counts on
        # its next check to end the job.
        global _evaluated
        _evaluated = True
        return original(*args, **kwargs)

    return evaluate


def _save(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def save_checkpoint_and_time(*args: Any, **kwargs: Any) -> Any:
        _reveal(module.get_args())  # they go into the checkpoint
        return original(*args, **kwargs)

    return save_checkpoint_and_time


PATCH = Patch(
    name="time-limit",
    reason="With --exit-duration-in-mins every step ends in a wait for all ranks' clocks.",
    swaps=(
        Swap(f"{_TRAINING}:checkpoint_and_decide_exit", _decide, ("get_args", "_TRAIN_START_TIME")),
        Swap(f"{_TRAINING}:save_checkpoint_and_time", _save),
        Swap(f"{_TRAINING}:evaluate", _evaluate),
    ),
)
