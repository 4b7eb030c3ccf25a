"""`--profile` captures the steps it names.

Upstream's torch profiler counts steps from the start of the process and runs one early, so it
misses its window after a resume, or crashes. It writes nothing if the run ends first, and makes a
folder called `None`. Its nsys capture starts only on equality with the first step.

That code is inline in the training loop. We show the loop an `args` whose `profile` is off, and
run the profilers from the phases. The real `args`, which checkpoints hold, is never touched.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from megatron.hotpath.base import console
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job.patches.step_phases import TRAINING, listening
from megatron.hotpath.job.recording.profiling import profiling, window

_LOOP = ("train", "post_training_step_callbacks")

_shown_to_loop: Any = None


def _without_profile(args: Any) -> Any:
    """Shares its attributes with `args`, so what the loop assigns still lands there."""
    view: Any = object.__new__(type("Args", (type(args),), {"profile": property(lambda _: False)}))
    view.__dict__ = vars(args)
    return view


def _get_args(original: Callable[[], Any], module: ModuleType) -> Callable[[], Any]:
    @functools.wraps(original)
    def get_args() -> Any:
        if _shown_to_loop is not None:
            caller = sys._getframe(1)
            if caller.f_code.co_name in _LOOP and caller.f_globals is vars(module):
                return _shown_to_loop
        return original()

    return get_args


def _why_nothing_is_profiled(args: Any) -> str | None:
    if not args.profile:
        return "--use-pytorch-profiler needs --profile" if args.use_pytorch_profiler else None
    steps, world_size = window(args), torch.distributed.get_world_size()
    if max(steps.start, args.iteration + 1) > min(steps.stop - 1, args.train_iters):
        return (
            f"the profile steps are iterations {steps.start}-{steps.stop - 1}, and this run "
            f"does {args.iteration + 1}-{args.train_iters}"
        )
    if args.profile_ranks and not set(args.profile_ranks) & set(range(world_size)):
        return f"--profile-ranks names none of this job's {world_size} ranks"
    return None


@contextlib.contextmanager
def _around_training(args: Any) -> Iterator[None]:
    global _shown_to_loop
    if args.profile and not window(args):
        flags = f"--profile-step-end ({args.profile_step_end}) is not above --profile-step-start"
        if args.use_pytorch_profiler:
            console.stop(UsageError(f"{flags} ({args.profile_step_start})"))
        # Upstream then lets nsys run to the end of the job, and job scripts may count on it.
        console.say(f"{flags}, so the capture will not stop")
    elif why := _why_nothing_is_profiled(args):
        console.say(f"nothing will be profiled: {why}")
    chosen = not args.profile_ranks or torch.distributed.get_rank() in args.profile_ranks
    if not (args.profile and chosen and window(args)):
        yield
        return

    _shown_to_loop = _without_profile(args)
    try:
        with profiling(args):
            yield
    finally:
        _shown_to_loop = None


PATCH = Patch(
    name="profiler",
    reason="--profile records the wrong steps, and none after a resume or an early end.",
    swaps=(
        Swap(f"{TRAINING}:get_args", _get_args, needs=_LOOP, aliases=False),
        listening(_around_training),
    ),
    requires=("phases",),
)
