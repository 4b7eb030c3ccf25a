"""The training loops that hotpath knows. Only this package reads a loop's step or settings."""

from collections.abc import Callable, Iterable

from megatron.hotpath.engine import Swap
from megatron.hotpath.job.loops.bridge import BRIDGE
from megatron.hotpath.job.loops.core import CORE
from megatron.hotpath.job.loops.loop import Loop
from megatron.hotpath.job.loops.megatron_lm import MEGATRON_LM
from megatron.hotpath.job.step import frames

__all__ = [
    "BRIDGE",
    "CORE",
    "LOOPS",
    "MEGATRON_LM",
    "Loop",
    "for_each_loop",
    "is_in_pretrain",
    "is_still_setting_up",
]

# The loops whose functions we know. A feature that also works in any other loop adds `CORE`.
LOOPS: list[Loop] = [MEGATRON_LM, BRIDGE]


def for_each_loop(swaps_of: Callable[[Loop], Iterable[Swap]]) -> list[Swap]:
    return [swap for loop in LOOPS for swap in swaps_of(loop)]


def is_in_pretrain() -> bool:
    """Return whether a known loop's `pretrain` is a caller, so that its `train` will run."""
    return not {loop.functions.pretrain for loop in LOOPS}.isdisjoint(frames.callers())


def is_still_setting_up() -> bool:
    """Return whether a pass that runs now is a warm-up, after which a known `train` will run.

    It is not if the script has put a loop of its own in the place of that `train`.
    """
    callers = frames.callers()
    return any(
        loop.functions.pretrain in callers
        and loop.functions.train_step not in callers
        and not loop.user_code_in(loop.functions.train)
        for loop in LOOPS
    )
