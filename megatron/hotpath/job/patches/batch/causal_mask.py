"""Shares one causal mask among the local layers that are given no attention mask.

Upstream builds it in every layer, by way of two float32 tensors of its size. We hand out the same
one for as long as autograd holds it anyway, so it never takes more memory than upstream's.
Only the softmax gets it. A batch's mask is left alone, since a script may do anything with that.
"""

import weakref

import torch
from torch.compiler import is_compiling
from torch.utils.weak import TensorWeakRef

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import ITSELF, Patch, Swap


def _capture() -> object:
    """Return None outside a graph's capture, and else a key that no other capture has."""
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return None
    which = getattr(torch.cuda.CUDAGraph, "get_currently_capturing_graph", None)  # new in torch
    return weakref.ref(which()) if which else object()


def _replace(original: Function) -> Function:
    last: tuple[TensorWeakRef, tuple[int, object, int]] | None = None

    def get_default_causal_mask(sq: int) -> torch.Tensor:
        nonlocal last
        if is_compiling() or torch.is_inference_mode_enabled():
            return original(sq)
        mask, capture = last[0]() if last else None, _capture()  # a graph must own what it reads
        if last is None or mask is None or last[1] != (sq, capture, mask._version):
            mask = original(sq)
            last = TensorWeakRef(mask), (sq, capture, mask._version)
        return mask

    return get_default_causal_mask


PATCH = Patch(
    name="causal-mask",
    reason="Without Transformer Engine or a batch's mask, every layer builds the same one.",
    swaps=(
        # This is where its one caller looks it up.
        Swap(
            "megatron.core.fusions.fused_softmax:get_default_causal_mask",
            _replace,
            parameters=("sq",),
            aliases=False,
            stands_for=(ITSELF, "FusedScaleMaskSoftmax.forward_torch_softmax"),
        ),
    ),
)
