"""The training loops that hotpath knows. Only this package reads a loop's step or settings."""

from collections.abc import Callable, Iterable

from megatron.hotpath.engine import Swap
from megatron.hotpath.job.loops.bridge import BRIDGE
from megatron.hotpath.job.loops.loop import Loop
from megatron.hotpath.job.loops.megatron_lm import MEGATRON_LM

__all__ = ["BRIDGE", "LOOPS", "MEGATRON_LM", "Loop", "for_each_loop"]

LOOPS: list[Loop] = [MEGATRON_LM, BRIDGE]


def for_each_loop(swaps_of: Callable[[Loop], Iterable[Swap]]) -> list[Swap]:
    return [swap for loop in LOOPS for swap in swaps_of(loop)]
