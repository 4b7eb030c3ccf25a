"""Computes unfused RoPE's cosines and sines once in a forward pass.

Upstream computes both for the queries and again for the keys, in every layer. Where the whole head
is rotated, it also splits off an empty remainder and joins it on again, which autograd must undo.

Latent attention first moves each pair's members to the two halves of the head, which takes four
more slices and a copy. We leave the pairs where they are, and multiply each by a 2 x 2 matrix. The
products and sums are upstream's, and so is their rounding.
"""

import inspect
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import ITSELF, Patch, Swap
from megatron.hotpath.job.step import phases

_OURS = ("rotary_interleaved", "mscale")  # any other option that is set keeps upstream's code

type Tables = Sequence[Tensor]


def _waves(angles: Tensor, dtype: torch.dtype, scale: float) -> Tables:
    """Return the cosines and the sines."""
    return [wave(angles).mul(scale).to(dtype) for wave in (torch.cos, torch.sin)]


def _columns(angles: Tensor, dtype: torch.dtype, scale: float) -> Tables:
    """Return the matrices' columns: the factors for the pairs' first members, and their second."""
    cos, sin = torch.cos(angles).chunk(2, -1), torch.sin(angles).chunk(2, -1)
    entries = torch.cat((cos[0], sin[1], -sin[0], cos[1]), -1).mul_(scale).to(dtype)
    return entries.unflatten(-1, (2, 2, -1)).unbind(-3)


def _cached(make: Function, angles: Tensor, dtype: torch.dtype, scale: float) -> Tables:
    """Return the tables that `make` computes. They are cached on `angles`, and freed with it.

    The cache lasts one forward pass, because a write through `.data` does not change the version.
    """
    key = make, phases.forward_passes, angles._version, dtype, scale
    kept = getattr(angles, "_hotpath_tables", None)
    if kept is None or kept[0] != key:
        kept = angles._hotpath_tables = key, make(angles, dtype, scale)
    return kept[1]


def _replace(original: Function, module: ModuleType) -> Function:
    defaults = inspect.signature(original).parameters
    usual_scale = defaults["mscale"].default
    # The option for latent attention. Where a Core has both names, the second is deprecated.
    latent = "mla_rotary_interleaved"
    latent = latent if latent in defaults else "multi_latent_attention"
    ours = {*_OURS, latent}

    def _apply_rotary_pos_emb_bshd(t: Tensor, freqs: Tensor, *args: Any, **options: Any) -> Tensor:
        if (
            is_compiling()
            or args
            or any(value for name, value in options.items() if name not in ours)
            or (options.get(latent) and options.get("rotary_interleaved"))
            or not torch.is_grad_enabled()
            or torch.is_inference_mode_enabled()
            or freqs.is_inference()  # Megatron caches the angles, wherever they were made
            or freqs.requires_grad
            or (freqs.dim(), freqs.shape[-1]) != (t.dim(), t.shape[-1])
            # A replayed graph gets new angles at the same address.
            or (t.is_cuda and torch.cuda.is_current_stream_capturing())
        ):
            return original(t, freqs, *args, **options)
        scale = options.get("mscale", usual_scale)
        if options.get(latent):
            for_first, for_second = _cached(_columns, freqs, t.dtype, scale)
            first, second = t.unflatten(-1, (1, -1, 2)).unbind(-1)
            return (first * for_first + second * for_second).flatten(-2).contiguous()
        cosines, sines = _cached(_waves, freqs, t.dtype, scale)
        t = t.view_as(t)  # its two gradients are added to each other first, as upstream's are
        kept = t * cosines
        turned = module._rotate_half(t, options.get("rotary_interleaved", False)) * sines
        return (kept + turned).contiguous()

    return _apply_rotary_pos_emb_bshd


PATCH = Patch(
    name="rope-tables",
    reason="Unfused RoPE computes the same cosines and sines twice in every layer.",
    swaps=(
        Swap(
            "megatron.core.models.common.embeddings.rope_utils:_apply_rotary_pos_emb_bshd",
            _replace,
            needs=("_rotate_half",),
            parameters=("t", "freqs", *_OURS),
            stands_for=(ITSELF,),
        ),
    ),
    requires=("phases",),
)
