"""No read for the number of samples in a step, where it cannot have changed.

From Core 0.20 a loss function may report how many samples it saw. If it does not, upstream uploads
-1, reads it back, and then multiplies out the batch size. We let it do that once for each number of
microbatches, and remember the answer.

In a pipeline only the last stage knows whether the loss function reported, so there the broadcast
and its read stay.
"""

import functools
from types import ModuleType
from typing import Any

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Swap


def _remembering(original: Function, module: ModuleType) -> Function:
    answers: dict[tuple[int, Any], int] = {}

    @functools.wraps(original)
    def samples_seen(losses_reduced: list[dict[str, Any]], args: Any, pg_collection: Any) -> int:
        reported = any("_samples_seen" in losses for losses in losses_reduced)
        if reported or module.get_pg_size(pg_collection.pp) > 1:
            return original(losses_reduced, args, pg_collection)
        key = module.get_num_microbatches(), module.get_current_running_global_batch_size()
        if key not in answers:
            answers[key] = original(losses_reduced, args, pg_collection)
        return answers[key]

    return samples_seen


SWAP = Swap(
    "megatron.training.training:_get_samples_seen_in_iteration",
    _remembering,
    needs=("get_pg_size", "get_num_microbatches", "get_current_running_global_batch_size"),
    parameters=("losses_reduced", "args", "pg_collection"),
    optional=True,
)
