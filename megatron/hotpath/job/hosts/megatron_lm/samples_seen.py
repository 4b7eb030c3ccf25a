"""No read for the number of samples in a step, where it cannot have changed.

From Core 0.20 a loss function may report how many samples it saw. If it does not, upstream uploads
-1, reads it back, and then multiplies out the batch size. We let it do that once for each number of
microbatches, and remember the answer.

In a pipeline only the last stage knows whether the loss function reported, so upstream broadcasts
too. `pipeline-waits` asks that stage in the first step, and holds it to its answer.
"""

import functools
from types import ModuleType
from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.step import late


def _on_any_stage(true_here: bool, stages: Any) -> bool:
    vote = late.on_device(true_here, torch.int32)
    torch.distributed.all_reduce(vote, torch.distributed.ReduceOp.MAX, stages)
    return bool(vote.item())


def _remembering(original: Function, module: ModuleType, *, pipelined: bool) -> Function:
    answers: dict[tuple[int, Any], int] = {}
    reported_at_first: bool | None = None

    @functools.wraps(original)
    def samples_seen(losses_reduced: list[dict[str, Any]], args: Any, pg_collection: Any) -> int:
        nonlocal reported_at_first
        if (module.get_pg_size(pg_collection.pp) > 1) != pipelined:
            return original(losses_reduced, args, pg_collection)
        reported = any("_samples_seen" in losses for losses in losses_reduced)
        if pipelined:
            if reported_at_first is None:
                reported_at_first = _on_any_stage(reported, pg_collection.pp)
            if reported and not reported_at_first:
                raise RuntimeError(
                    "The loss function reports _samples_seen now, and did not in the first step. "
                    "Such a script cannot use --hotpath-enable pipeline-waits."
                )
        if reported or reported_at_first:
            return original(losses_reduced, args, pg_collection)
        key = module.get_num_microbatches(), module.get_current_running_global_batch_size()
        if key not in answers:
            answers[key] = original(losses_reduced, args, pg_collection)
        return answers[key]

    return samples_seen


ON_ONE_STAGE, IN_A_PIPELINE = (
    Swap(
        "megatron.training.training:_get_samples_seen_in_iteration",
        functools.partial(_remembering, pipelined=pipelined),
        needs=("get_pg_size", "get_num_microbatches", "get_current_running_global_batch_size"),
        parameters=("losses_reduced", "args", "pg_collection"),
        optional=True,
    )
    for pipelined in (False, True)
)
