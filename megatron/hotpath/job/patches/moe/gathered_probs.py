"""Removes the all-gather dispatcher's second wait.

The dispatcher reads its experts' token counts, and then picks those tokens' probabilities with
`masked_select`. That waits again to learn the size of its result, which is the sum of the counts.

Upstream's method runs as it is, on probabilities whose `masked_select` only notes its operands. We
make the selection when the method has returned the counts.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import ITSELF, Patch, Swap


class _Selection(NamedTuple):
    values: Tensor
    mask: Tensor


class _SelectedLater(Tensor):
    """A tensor whose slices, transposes and copies, like itself, put off `masked_select`."""

    def masked_select(self, mask: Tensor) -> _Selection:
        return _Selection(self.as_subclass(Tensor), mask)


class _Select(torch.autograd.Function):
    """`masked_select` with a known size.

    The gradient of `index_select` would be an atomic sum, which flushes denormals on a GPU.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, mask: Tensor, size: int) -> Tensor:
        ctx.save_for_backward(mask)
        return values.take(torch.nonzero_static(mask.view(-1), size=size).view(-1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (mask,) = ctx.saved_tensors
        return gradient.new_zeros(mask.shape).masked_scatter_(mask, gradient), None, None


def _replace(original: Function) -> Function:
    def dispatch_postprocess(self: Any, hidden_states: Tensor, probs: Tensor) -> Any:
        if is_compiling() or type(probs) is not Tensor:
            return original(self, hidden_states, probs)
        tokens, counts, selection = original(self, hidden_states, probs.as_subclass(_SelectedLater))
        self.local_probs = _Select.apply(*selection, sum(counts.tolist()))
        return tokens, counts, self.local_probs

    return dispatch_postprocess


PATCH = Patch(
    name="gathered-probs",
    reason="The all-gather dispatcher waits for the GPU to learn a size that it has just read.",
    swaps=(
        Swap(
            "megatron.core.transformer.moe.token_dispatcher"
            ":MoEAllGatherTokenDispatcher.dispatch_postprocess",
            _replace,
            parameters=("hidden_states", "probs"),
            stands_for=(ITSELF,),
        ),
    ),
)
