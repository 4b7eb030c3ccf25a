"""Reads packed sequences' token counts, for the step's FLOPs, with the gate.

After the update, upstream sums two counts over all ranks and reads them. They are final once the
forward passes have run, so we sum a copy just before the gate, whose read then fetches it.

Upstream's function still runs, and makes its own all-reduce, so the ranks' collectives match even
if one of them has to read again. The loop gets the same real floats in the same step.
"""

import contextlib
import sys
from typing import Any, NamedTuple

import torch

from megatron.hotpath.base.wrapping import shadowed
from megatron.hotpath.engine import ITSELF, Call, Patch, Swap
from megatron.hotpath.job.loops import MEGATRON_LM
from megatron.hotpath.job.step import frames, lazy


class _Sums(NamedTuple):
    counts: torch.Tensor  # upstream's running counts on this rank
    version: int  # theirs when they were summed
    values: list[lazy.LazyScalar]


_sums: _Sums | None = None


def _before_the_gate(call: Call) -> None:
    global _sums
    _sums, loop = None, sys.modules.get(MEGATRON_LM.module)
    if (
        getattr(loop, "_seqlen_stats_active", False)
        and vars(loop)["mpu"].model_parallel_is_initialized()  # or upstream sums nothing
        and call.args[0].state is call.module.RerunState.INITIAL_RUN
        and frames.nearest_caller().name == MEGATRON_LM.functions.train_step
    ):
        counts = vars(loop)["_seqlen_stats_in_iteration"]
        total = counts.clone()
        if not getattr(loop, "_seqlen_stats_are_global", False):
            torch.distributed.all_reduce(total)
        _sums = _Sums(counts, counts._version, [lazy.LazyScalar(value) for value in total])


def _consuming(call: Call) -> contextlib.AbstractContextManager[Any] | None:
    global _sums
    sums, _sums, counts = _sums, None, call.module._seqlen_stats_in_iteration
    if sums is None or sums.counts is not counts or sums.version != counts._version:
        return None
    return shadowed(counts, "tolist", lambda: [float(value) for value in sums.values])


PATCH = Patch(
    name="packed-flops",
    reason="With packed sequences, the loop waits after each update to count the step's FLOPs.",
    swaps=(
        Swap(
            "megatron.core.rerun_state_machine:RerunStateMachine.should_run_forward_backward",
            hook=_before_the_gate,
            needs=("RerunState",),
            loop=MEGATRON_LM.module,
        ),
        Swap(
            f"{MEGATRON_LM.module}:consume_seqlen_stats_in_iteration",
            hook=_consuming,
            needs=("_seqlen_stats_in_iteration", "_seqlen_stats_active", "mpu"),
            optional=True,
            loop=MEGATRON_LM.module,
            stands_for=(ITSELF, "update_seqlen_stats_from_cu_seqlens"),
        ),
    ),
    fixed_once_training=True,
)
