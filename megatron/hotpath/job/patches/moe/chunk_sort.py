"""Makes the all-to-all dispatcher's unfused sort one node of the autograd graph.

Without --moe-permute-fusion, each layer reorders three tensors by cutting them into a chunk for
each expert of the model. Autograd tracks every chunk as a view, and passes a gradient for each.
The gradient of a reordering is the opposite reordering, so autograd need not see the chunks. The
GPU runs the same copies as on stock.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import ITSELF, Patch, Swap


def _reordered(rows: Tensor, sizes: list[int], order: list[int]) -> Tensor:
    chunks = rows.unsafe_split_with_sizes(sizes)  # safe, since nothing writes to them
    return torch.cat(list(map(chunks.__getitem__, order)))


class _Reorder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sizes: list[int], order: list[int]) -> Tensor:
        ctx.chunks = sizes, order
        return _reordered(rows, sizes, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        sizes, order = ctx.chunks
        back = sorted(range(len(order)), key=order.__getitem__)
        return _reordered(gradient, [sizes[chunk] for chunk in order], back), None, None


def _replace(original: Function) -> Function:
    def sort_chunks_by_idxs(
        input: Tensor,
        split_sizes: Tensor,
        sorted_idxs: Tensor,
        probs: Tensor | None = None,
        fused: bool = False,
    ) -> Any:
        if not (fused or is_compiling()) and type(input) is Tensor:
            sizes, order = split_sizes.tolist(), sorted_idxs.tolist()
            if sorted(order) == list(range(len(sizes))):  # no chunk is dropped or repeated
                tokens = _Reorder.apply(input, sizes, order)
                return tokens, None if probs is None else _Reorder.apply(probs, sizes, order)
        return original(input, split_sizes, sorted_idxs, probs, fused)

    return sort_chunks_by_idxs


PATCH = Patch(
    name="chunk-sort",
    reason="Sorting tokens by expert gives autograd three views to track for each expert.",
    swaps=(
        Swap(
            "megatron.core.transformer.moe.moe_utils:sort_chunks_by_idxs",
            _replace,
            parameters=("input", "split_sizes", "sorted_idxs", "probs", "fused"),
            stands_for=(ITSELF,),
        ),
    ),
)
