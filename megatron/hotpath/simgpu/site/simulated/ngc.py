"""Stands in for the kernels that an NGC container has and pip lacks: Apex's, and cuDNN's attention.

Each function allocates what the real one returns or keeps, and computes nothing.
"""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor


def is_wanted() -> bool:
    return os.environ.get("SIMGPU_NGC") == "1"


class _LayerNorm:
    """Apex's layer norm keeps its input and two statistics for each row, and so does torch's."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, *settings: Any) -> Tensor:
        return torch.nn.functional.layer_norm(x, weight.shape, weight, bias)

    @classmethod
    def apply(cls, *arguments: Any) -> Tensor:
        return cls.forward(None, *arguments)


def _add_module(name: str, **contents: Any) -> None:
    if name not in sys.modules:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(sys.modules[name]).update(contents)
    if parent := name.rpartition(".")[0]:
        _add_module(parent)


def add_apex() -> None:
    def accumulate(*tensors: Tensor) -> None:
        """Do nothing: the real product goes straight into `main_grad`."""

    _add_module(
        "fused_weight_gradient_mlp_cuda",
        wgrad_gemm_accum_fp32=accumulate,
        wgrad_gemm_accum_fp16=accumulate,
    )
    _add_module("apex.normalization.fused_layer_norm", FusedLayerNormAffineFunction=_LayerNorm)
    _add_module("apex.contrib.layer_norm.layer_norm", FastLayerNormFN=_LayerNorm)
    for kind in ("", "_masked", "_upper_triang_masked"):
        _add_module(
            f"scaled{kind}_softmax_cuda",
            forward=lambda scores, *_: torch.empty_like(scores),
            backward=lambda gradient, *_: gradient.contiguous(),  # it works in place
            get_batch_per_block=lambda *sizes: 4,
        )


def _attention_forward(*arguments: Any) -> list[Tensor]:
    q, _, v = arguments[16:19]
    layout, wants_largest_logit = arguments[7].name, arguments[-2]
    *tokens, heads, _ = q.shape
    if layout == "NVTE_THD":
        statistics = (*tokens, heads, 1)
    else:
        batch, length = tokens[::-1] if layout == "NVTE_SBHD" else tokens
        statistics = (batch, heads, length, 1)
    kept = [q.new_empty(statistics, dtype=torch.float32) for _ in range(1 + wants_largest_logit)]
    out = q.new_empty(*tokens, heads, v.shape[-1])
    return [out, *kept, q.new_empty(2, dtype=torch.int64)]


def _attention_backward(*arguments: Any) -> list[Tensor | None]:
    q, k, v, out = arguments[19:23]
    # cuDNN's workspace holds dq in float32, and dk and dv for each query head.
    workspace = [q.new_empty(q.shape, dtype=torch.float32)]
    if k.shape[-2] != q.shape[-2]:
        workspace += [q.new_empty(q.shape), out.new_empty(out.shape)]
    return [*(tensor.new_empty(tensor.shape) for tensor in (q, k, v)), None, None]


def add_cudnn_attention(extension: ModuleType) -> None:
    backends = extension.NVTE_Fused_Attn_Backend

    def choose(attention: Any) -> tuple[Any, str]:
        if attention.qkv_dtype.name in ("kBFloat16", "kFloat16"):
            return backends.NVTE_F16_arbitrary_seqlen, ""
        return backends.NVTE_No_Backend, "the simulated GPU has cuDNN's attention in 16 bits only"

    vars(extension).update(
        get_fused_attn_backend=choose,
        fused_attn_fwd=_attention_forward,
        fused_attn_bwd=_attention_backward,
    )
