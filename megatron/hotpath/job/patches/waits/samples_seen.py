"""Skips the read of a step's sample count, where that count cannot have changed.

From Core 0.20 a loss function may report how many samples it saw. If it does not, upstream uploads
-1, reads it back, and then multiplies out the batch size. We let it do that once for each number of
microbatches, and cache the answer.

In a pipeline only the last stage knows whether the loss function reported, so upstream broadcasts
too. `pipeline-waits` asks that stage in the first step, and requires the same answer from then on.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from megatron.hotpath.engine import ITSELF, Call, Swap
from megatron.hotpath.job.loops import MEGATRON_LM
from megatron.hotpath.job.step.device import device_scalar


def _on_any_stage(true_here: bool, stages: Any) -> bool:
    vote = device_scalar(true_here, torch.int32)
    torch.distributed.all_reduce(vote, torch.distributed.ReduceOp.MAX, stages)
    return bool(vote.item())


class Cache:
    """The answers for jobs with a pipeline, or for those without."""

    def __init__(self, pipelined: bool) -> None:
        self._pipelined = pipelined
        self._answers: dict[tuple[int, Any], int] = {}
        self._reported_at_first: bool | None = None

    def clear(self) -> None:
        self._answers, self._reported_at_first = {}, None

    @contextlib.contextmanager
    def _answering(self, call: Call) -> Iterator[None]:
        if not self._is_constant(call):
            yield
            return
        module = call.module
        key = module.get_num_microbatches(), module.get_current_running_global_batch_size()
        if key in self._answers:
            call.skip(self._answers[key])
        yield
        self._answers[key] = call.result

    def _is_constant(self, call: Call) -> bool:
        given = call.arguments
        stages = given["pg_collection"].pp
        if (call.module.get_pg_size(stages) > 1) != self._pipelined:
            return False
        reported = any("_samples_seen" in losses for losses in given["losses_reduced"])
        if self._pipelined:
            if self._reported_at_first is None:
                self._reported_at_first = _on_any_stage(reported, stages)
            if reported and not self._reported_at_first:
                raise RuntimeError(
                    "The loss function reports _samples_seen now, and did not in the first step. "
                    "Such a script cannot use --hotpath-enable pipeline-waits."
                )
        return not (reported or self._reported_at_first)

    def swap(self) -> Swap:
        return Swap(
            f"{MEGATRON_LM.module}:_get_samples_seen_in_iteration",
            hook=self._answering,
            needs=("get_pg_size", "get_num_microbatches", "get_current_running_global_batch_size"),
            parameters=("losses_reduced", "args", "pg_collection"),
            optional=True,
            loop=MEGATRON_LM.module,
            stands_for=(
                ITSELF,
                "_pop_samples_seen",
                "get_batch_parallel_size",
                "megatron.training.config.container:PretrainConfigContainer.get_batch_parallel_size",
            ),
        )
