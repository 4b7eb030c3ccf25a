"""Counts the tokens that this rank's experts are given.

Every dispatcher gets the experts' output back with one row for each token. The host already knows
that shape, so counting waits for nothing.
"""

from typing import Any

from torch.compiler import is_dynamo_compiling

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.monitors.record import waits
from megatron.hotpath.job.monitors.record.slots import FORWARD
from megatron.hotpath.job.step import stacks

stacks.declare(__file__, stacks.Role.HIDDEN)


def _counting(original: Function) -> Function:
    def combine_preprocess(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Compiled code would guard on the count, and be compiled again for each value.
        if not is_dynamo_compiling() and (now := waits.recorder) and now.slot == FORWARD:
            try:  # noqa: SIM105, since `suppress` costs three calls in every layer
                now.expert_tokens += args[0].shape[0]
            except (IndexError, AttributeError):  # a fork passes something else
                pass
        return original(self, *args, **kwargs)

    return combine_preprocess


SWAPS = tuple(
    Swap(
        f"megatron.core.transformer.moe.token_dispatcher:MoE{kind}TokenDispatcher.combine_preprocess",
        _counting,
        optional=True,
    )
    for kind in ("AllGather", "AlltoAll", "Flex")
)
