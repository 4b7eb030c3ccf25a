"""The causal mask is a constant, so it is made once, on the device.

Local layers that are given no mask build one in every layer. hosts/megatron_lm/loader_mask.py
spares the loader the same work.
"""

import functools
from types import ModuleType

import torch
from torch.compiler import is_compiling

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job.step import masks


def _replace(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def get_default_causal_mask(sq: int) -> torch.Tensor:
        return original(sq) if is_compiling() else masks.causal((sq, sq))

    return get_default_causal_mask


PATCH = Patch(
    name="causal-mask",
    reason="The same attention mask is built and copied to the GPU for every microbatch.",
    swaps=(
        # Where its one caller looks it up.
        Swap(
            "megatron.core.fusions.fused_softmax:get_default_causal_mask",
            _replace,
            parameters=("sq",),
            aliases=False,
        ),
    ),
)
