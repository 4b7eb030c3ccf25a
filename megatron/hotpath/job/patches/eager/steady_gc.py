"""Makes garbage collection short, and puts it in the same step on every rank.

Python collects when its counts say so, which is a different step on each rank, and a full
collection visits every object that start-up made. All ranks wait for whichever is collecting.

Once the first steps have compiled, we freeze what exists, so that no collection visits it, and turn
automatic collection off. Each step then collects just before the gate, where the host would
otherwise wait for the GPU. Less often would not do: garbage in cycles holds GPU memory.

With --manual-gc, Megatron's own schedule stays, and we only freeze.
"""

import contextlib
import gc
import os
from collections.abc import Iterator

from megatron.hotpath.engine import Patch
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.loops import LOOPS, Loop
from megatron.hotpath.job.step import phases

WARM_UP_STEPS = 2

_LONG = (Phase.EVALUATION, Phase.CHECKPOINT)  # in these, Python collects as usual


class _Collector(phases.Listener):
    order = phases.Order.WORK

    def __init__(self, steps_done: int) -> None:
        self._first = steps_done + WARM_UP_STEPS + 1
        self.frozen = self.in_charge = False

    def enter(self, phase: Phase) -> None:
        if not self.frozen and phase is Phase.ITERATION and phases.step >= self._first:
            gc.collect()
            gc.freeze()
            self.frozen, self.in_charge = True, gc.isenabled()
            gc.disable()
        elif phase is Phase.GATE and self.in_charge:
            gc.collect()
        elif phase in _LONG:
            self.let_python_collect()

    def exit(self, phase: Phase) -> None:
        if self.in_charge and phase in _LONG:
            gc.disable()

    def let_python_collect(self) -> None:
        if self.in_charge:
            gc.enable()


@contextlib.contextmanager
def _collecting(loop: Loop) -> Iterator[None]:
    collector = _Collector(loop.steps_done())
    os.register_at_fork(after_in_child=collector.let_python_collect)  # a worker has no steps
    try:
        with phases.listening(collector):
            yield
    finally:
        collector.let_python_collect()
        collector.in_charge = False
        if collector.frozen:
            gc.unfreeze()


PATCH = Patch(
    name="steady-gc",
    reason="Each rank collects garbage in a step of its own, and the others wait for it.",
    swaps=[loop.while_training(_collecting) for loop in LOOPS],
    requires=("phases",),
    needs_loop=True,
    opt_in=True,
    recommended=True,
)
