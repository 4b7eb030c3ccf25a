"""The `dashboard` patch: adds `hotpath/` scalars to the job's TensorBoard and W&B.

The figures come from the step record of the one rank that has the writers, so they need no wait and
no collective. The other ranks do nothing. Megatron's own scalars stay as they are.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from megatron.hotpath.engine import Call, Patch, Swap
from megatron.hotpath.job.loops import Loop, for_each_loop
from megatron.hotpath.job.step import phases

if TYPE_CHECKING:
    from megatron.hotpath.job.monitors.dashboard.board import Board

_board: "Board | None" = None


@contextlib.contextmanager
def _showing(loop: Loop) -> Iterator[None]:
    """Feed the writers while the loop trains. This outlasts the record, and gets its last steps."""
    global _board
    tensorboard, wandb = loop.tensorboard(), loop.wandb()
    if not (tensorboard or wandb):
        yield
        return
    # These need msgspec, and a job with neither writer can train without it.
    from megatron.hotpath.job.monitors.dashboard.board import Board
    from megatron.hotpath.job.monitors.record.writer import observers

    _board = board = Board(
        tensorboard,
        has_wandb=bool(wandb),
        log_interval=loop.setting("logger", "log_interval") or 1,
        tensorboard_interval=loop.setting("logger", "tensorboard_log_interval") or 1,
    )
    observers.append(board.observe)
    try:
        yield
    finally:
        observers.remove(board.observe)
        _board = None
        board.close()


def _add_to_wandb(loop: Loop, call: Call) -> None:
    if _board and phases.step % _board.interval == 0:
        _board.log_to(loop.wandb(), phases.step)


def _loop_swaps(loop: Loop) -> tuple[Swap, ...]:
    return (
        # Innermost, so that `late-logging` keeps this call in order with the rows that it holds.
        loop.hook("log", _add_to_wandb, innermost=True, provides="the scalars in W&B"),
        loop.while_training(_showing),
    )


PATCH = Patch(
    name="dashboard",
    reason="Adds the step's phases, waits, goodput, MFU and memory to TensorBoard and W&B.",
    swaps=for_each_loop(_loop_swaps),
    requires=("step-record",),
    needs_loop=True,
)
