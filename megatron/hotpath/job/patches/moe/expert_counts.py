"""Counts each expert's tokens for the expert bias without entering `torch.compile`.

The router adds one sum to a counter in each layer, and the way into the compiled function takes
several times as long as that. We run upstream's own function uncompiled.

The sums are whole numbers, so the result is the same. The exception is a counter of 16 bits, as up
to Core 0.19 with --bf16: compiled code rounds it once and eager code twice, so it stays compiled.
"""

from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import ITSELF, NotNeeded, Patch, Swap

_EXACT = (torch.int64, torch.float32)


def _replace(original: Any) -> Function:
    if (uncompiled := getattr(original, "_torchdynamo_orig_callable", None)) is None:
        raise NotNeeded("torch.compile is off")

    def _apply_expert_bias(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.enable_expert_bias and self.local_tokens_per_expert.dtype not in _EXACT:
            return original(self, *args, **kwargs)
        return uncompiled(self, *args, **kwargs)

    return _apply_expert_bias


PATCH = Patch(
    name="expert-counts",
    reason="Each router enters torch.compile to add one sum to a counter.",
    swaps=(
        Swap(
            "megatron.core.transformer.moe.router:TopKRouter._apply_expert_bias",
            _replace,
            stands_for=(ITSELF,),
        ),
    ),
)
