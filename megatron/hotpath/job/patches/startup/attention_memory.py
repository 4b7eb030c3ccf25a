"""Warns at start-up of attention that will fill the GPU.

Without a fused kernel, each layer keeps a matrix of sequence by sequence for every head until its
backward pass. Megatron's local layers do so even if `--attention-backend flash` was given.
"""

from typing import Any

import torch

from megatron.hotpath.base import console

_GIB = 2**30


def _recomputed(args: Any) -> bool:
    if args.recompute_granularity == "selective":
        return "core_attn" in (args.recompute_modules or ["core_attn"])
    return args.recompute_granularity is not None


def score_bytes(args: Any) -> int:
    """Return the bytes of attention scores that one GPU keeps.

    Pipelining does not lower this: the first stage holds as many microbatches as there are stages.
    """
    fused = args.transformer_impl != "local"
    if _recomputed(args) or (fused and args.attention_backend.name not in ("unfused", "local")):
        return 0
    heads = args.num_attention_heads // args.tensor_model_parallel_size
    matrices = (args.num_layers or 0) * args.micro_batch_size * heads
    return int(matrices * (args.seq_length or 0) ** 2 * args.params_dtype.itemsize)


def warn_if_large(args: Any) -> None:
    if not (scores := score_bytes(args)) or not torch.cuda.is_available():
        return
    memory = torch.cuda.get_device_properties(0).total_memory
    if scores > memory / 2:
        console.say(
            f"attention is unfused, so its scores alone take about {scores / _GIB:.0f} GiB of "
            f"this GPU's {memory / _GIB:.0f}, and the job may run out of memory. Use Transformer "
            "Engine with --attention-backend flash or fused, or --recompute-granularity selective."
        )
