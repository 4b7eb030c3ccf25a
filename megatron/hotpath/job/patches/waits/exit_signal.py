"""Lets the question of --exit-signal-handler ride on the gate.

After every step, upstream gathers one flag from each rank and reads them one by one. We send this
rank's flag with the gate's all-reduce, and skip the question if no rank had a signal by then. A
signal that comes after the host has reached the gate is therefore acted on one step later.

That delay comes out of the time left for a checkpoint, so it must be short. The ranks are still
asked, in one read, if steps are long, after an evaluation, and where user code runs after the gate.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch

from megatron.hotpath.engine import ITSELF, Call, Patch, Swap
from megatron.hotpath.job.loops import Loop, for_each_loop
from megatron.hotpath.job.step import frames, gate
from megatron.hotpath.job.step.check_queue import ranks_where

_RISK = gate.Risk.EXIT_SIGNAL
_WHY_IT_WAITS = (
    "With --exit-signal-handler, the ranks compare their flags after a signal, a long step or an "
    "evaluation, and where your own code runs after the gate."
)
LONG_STEP_SECONDS = 10

_handler: Any = None  # the one that the loop asks, once it has done so


@contextlib.contextmanager
def _training(loop: Loop) -> Iterator[None]:
    global _handler
    last_gate = time.monotonic()

    def may_be_signalled() -> bool:
        nonlocal last_gate
        before, last_gate = last_gate, time.monotonic()
        if _handler is None:
            return bool(loop.setting("train", "exit_signal_handler"))
        is_long = last_gate - before > LONG_STEP_SECONDS
        return bool(is_long or _handler._signal_received or loop.runs_user_code_after_gate())

    try:
        with gate.testing_for(_RISK, may_be_signalled):
            yield
    finally:
        _handler = None


def _signals(loop: Loop, call: Call) -> None:
    global _handler
    if not torch.distributed.is_initialized():
        return
    handler, flags = call.args[0], [0] * torch.distributed.get_world_size()
    by_the_loop = loop.running and frames.nearest_caller() == (loop.functions.decide_exit, True)
    if not (by_the_loop and handler is _handler and _RISK in gate.ruled_out):
        with frames.explaining_waits(_WHY_IT_WAITS):
            for rank in ranks_where(handler._signal_received):
                flags[rank] = 1
    if by_the_loop:
        _handler = handler
    call.skip(flags)


def _loop_swaps(loop: Loop) -> tuple[Swap, ...]:
    trusted = filter(None, (*loop.functions.after_step, loop.functions.decide_exit))
    return (
        loop.hook("signals_received", _signals, stands_for=(ITSELF, "all_gather_item")),
        loop.hook("evaluate", lambda loop, call: gate.ruled_out.discard(_RISK)),
        loop.while_training(_training, trusts=tuple(trusted)),
    )


PATCH = Patch(
    name="exit-signal",
    reason="With --exit-signal-handler every step ends in a wait for each rank's flag.",
    swaps=for_each_loop(_loop_swaps),
    fixed_once_training=True,
)
