"""Computes unfused RoPE's cosines and sines once in a forward pass.

Upstream computes both for the queries and again for the keys, in every layer. Where the whole head
is rotated, it also splits off an empty remainder and joins it on again, which autograd must undo.
"""

import inspect
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import ITSELF, Patch, Swap
from megatron.hotpath.job.step import phases

_OURS = ("rotary_interleaved", "mscale")  # any other option that is set keeps upstream's code


def _tables(angles: Tensor, dtype: torch.dtype, scale: float) -> list[Tensor]:
    """Return the cosines and sines. They are cached on `angles`, and so are freed with it.

    The cache lasts one forward pass, because a write through `.data` does not change the version.
    """
    key = phases.forward_passes, angles._version, dtype, scale
    kept = getattr(angles, "_hotpath_tables", None)
    if kept is None or kept[0] != key:
        kept = key, [wave(angles).mul(scale).to(dtype) for wave in (torch.cos, torch.sin)]
        angles._hotpath_tables = kept
    return kept[1]


def _replace(original: Function, module: ModuleType) -> Function:
    defaults = inspect.signature(original).parameters
    usual_scale = defaults["mscale"].default

    def _apply_rotary_pos_emb_bshd(t: Tensor, freqs: Tensor, *args: Any, **options: Any) -> Tensor:
        if (
            is_compiling()
            or args
            or any(value for name, value in options.items() if name not in _OURS)
            or not torch.is_grad_enabled()
            or torch.is_inference_mode_enabled()
            or freqs.is_inference()  # Megatron caches the angles, wherever they were made
            or freqs.requires_grad
            or (freqs.dim(), freqs.shape[-1]) != (t.dim(), t.shape[-1])
            # A replayed graph gets new angles at the same address.
            or (t.is_cuda and torch.cuda.is_current_stream_capturing())
        ):
            return original(t, freqs, *args, **options)
        cosines, sines = _tables(freqs, t.dtype, options.get("mscale", usual_scale))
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
