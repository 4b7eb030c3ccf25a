"""Megatron's compiled fusions, forward and backward, as Inductor really compiles them.

The simulated GPU cannot compute Triton's kernels. There the values are from the CPU's.
"""

import sys
import zlib
from types import SimpleNamespace

import torch

from megatron import hotpath
from tests import simgpu

hotpath.install()

from megatron.core.fusions import fused_bias_dropout, fused_bias_gelu  # noqa: E402
from megatron.core.transformer.moe.router import TopKRouter  # noqa: E402

entered = []


def note(frame, event, argument):
    if event == "call" and frame.f_code.co_name == "compile_wrapper":
        entered.append(frame.f_code)


torch.manual_seed(0)
device = "cpu" if simgpu.active() else "cuda"
with torch.autograd.set_multithreading_enabled(False):  # so that `note` sees backward too
    for _ in range(3):
        shapes = (16, 2, 32), (32,), (16, 2, 32)
        x, bias, residual = (torch.randn(s, device=device, requires_grad=True) for s in shapes)
        sys.setprofile(note)
        y = fused_bias_gelu.bias_gelu_impl(x, bias)
        y = fused_bias_dropout.bias_dropout_add_fused_train((y, bias), residual, 0.1)
        y.square().sum().backward()
        sys.setprofile(None)
        results = (t.detach().cpu().numpy().tobytes() for t in (y, x.grad, bias.grad))
        print("result", *map(zlib.crc32, results))
print("entered Dynamo", len(entered), "times")

# The calls that hotpath runs uncompiled.
x, residual = (torch.randn(64, 2, 32, device=device).bfloat16().requires_grad_() for _ in range(2))
counter = torch.zeros(32, dtype=torch.int64, device=device)
router = SimpleNamespace(enable_expert_bias=True, local_tokens_per_expert=counter)
entered.clear()
sys.setprofile(note)
y = fused_bias_dropout.bias_dropout_add_fused_train((x, None), residual, 0.0)
TopKRouter._apply_expert_bias(router, x.detach().flatten(0, 1) > 0)
sys.setprofile(None)
gradients = torch.autograd.grad(y, (x, residual), torch.randn_like(y.mT.contiguous()).mT)
print("result", [gradient.stride() for gradient in gradients])
results = y, *gradients, counter, torch.rand(4, device=device)
print("result", *(zlib.crc32(t.detach().float().cpu().numpy().tobytes()) for t in results))
print("of two plain sums,", len(entered), "entered Dynamo")
