"""Unfused RoPE, with its cosines and sines computed once for each table of angles.

Upstream computes both for the queries and again for the keys, in every layer. Where the whole head
is rotated, it also splits off an empty remainder and joins it on again, which autograd must undo.
"""

import functools
import inspect
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Patch, Swap

_OURS = ("rotary_interleaved", "mscale")  # any other option that is set keeps upstream's code


def _tables(angles: Tensor, dtype: torch.dtype, scale: float) -> list[Tensor]:
    """Kept on the angles, so that they go together."""
    key = angles._version, dtype, scale
    kept = getattr(angles, "_hotpath_tables", None)
    if kept is None or kept[0] != key:
        kept = key, [wave(angles).mul(scale).to(dtype) for wave in (torch.cos, torch.sin)]
        angles._hotpath_tables = kept
    return kept[1]


def _replace(original: Function, module: ModuleType) -> Function:
    defaults = inspect.signature(original).parameters
    usual_scale = defaults["mscale"].default

    @functools.wraps(original)
    def _apply_rotary_pos_emb_bshd(t: Tensor, freqs: Tensor, *args: Any, **options: Any) -> Tensor:
        if (
            is_compiling()
            or args
            or any(value for name, value in options.items() if name not in _OURS)
            or not torch.is_grad_enabled()  # what inference mode makes cannot be saved for backward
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
        ),
    ),
)
