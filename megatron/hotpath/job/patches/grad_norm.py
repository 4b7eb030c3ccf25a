"""The gradient norm and clipping without a read.

With a current Transformer Engine, upstream keeps the norm on the device, and we only spare Core
0.18 from reading it to compare it with infinity, which also lets that Core capture its optimizer.

With Apex it reads the norm once, and with neither once more for every parameter shard. It then
takes the root and the clipping factor in Python, that is in float64. We do the same arithmetic on
the device, so gradients and losses keep every bit.

Only Megatron's own loop gets a `Late` norm. Where other code can see it, it is read once.
"""

import functools
import inspect
import math
from types import ModuleType
from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import NotNeeded, Patch, Swap
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.step import callers, host_order, late, phases

_CLIP_GRADS = "megatron.core.optimizer.clip_grads"
_EPSILON = 1e-6  # what upstream adds to the norm before dividing


def _keeps_it_on_device(module: ModuleType) -> bool:
    return getattr(module, "multi_tensor_scale_tensor_impl", None) is not None


def _all_plain_float32(tensors: list[torch.Tensor]) -> bool:
    """FSDP's DTensors need reductions of their own; they keep upstream's code."""
    return all(type(t) is torch.Tensor and t.dtype is torch.float32 for t in tensors)


def _local_norm(module: ModuleType, grads: list[torch.Tensor]) -> torch.Tensor:
    if not grads:
        return late.on_device(0, torch.float32)
    if module.l2_norm_impl is not getattr(module, "local_multi_tensor_l2_norm", None):  # Apex
        overflow = late.on_device(0, torch.int32)
        return module.multi_tensor_applier(module.l2_norm_impl, overflow, [grads], False)[0]
    return host_order.combined(torch.stack([torch.linalg.vector_norm(grad) for grad in grads]))


def _get_norm(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def get_grad_norm_fp32(grads_for_norm: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            _keeps_it_on_device(module)
            or Phase.OPTIMIZER not in phases.stack
            or args
            or kwargs.keys() != {"grad_stats_parallel_group"}  # how Megatron asks for the 2-norm
            or not isinstance(grads_for_norm, list)
            or not _all_plain_float32(grads_for_norm)
        ):
            return original(grads_for_norm, *args, **kwargs)
        squares = _local_norm(module, grads_for_norm) ** 2.0
        torch.distributed.all_reduce(squares, group=kwargs["grad_stats_parallel_group"])
        return callers.number(squares.double().sqrt())

    return get_grad_norm_fp32


def _clip(original: Function, module: ModuleType) -> Function:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def clip_grad_by_total_norm_fp32(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        norm = given["total_norm"]
        if not isinstance(norm, late.Late):
            return original(*args, **kwargs)
        if _keeps_it_on_device(module):
            return original(**given | {"total_norm": norm.tensor.float()})
        grads = [grad for p in given["parameters"] if (grad := p.grad) is not None]
        if given.get("use_decoupled_grad") or not grads or not _all_plain_float32(grads):
            return original(**given | {"total_norm": float(norm)})
        # `number / tensor` would multiply by a reciprocal, which rounds twice.
        factor = torch.full_like(norm.tensor, given["max_norm"]) / (norm.tensor + _EPSILON)
        factor = torch.where(factor < 1, factor, 1.0)  # as upstream, a NaN norm scales nothing
        with torch.no_grad():
            torch._foreach_mul_(grads, factor.float().reshape(()))

    return clip_grad_by_total_norm_fp32


class _InAGraph(torch.Tensor):
    """For --optimizer-cuda-graph, which returns one tensor from every replay and allows no read."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __gt__(self, other: Any) -> Any:
        return False if isinstance(other, float) and other == math.inf else self.gt(other)


def _chained_norm(original: Function, module: ModuleType) -> Function:
    uses = inspect.unwrap(module.ChainedOptimizer.step).__code__.co_names
    if "grad_norm_skip_threshold" not in uses or "isfinite" in uses:
        raise NotNeeded("this Core does not compare the norm with an infinite threshold")

    @functools.wraps(original)
    def get_grad_norm(self: Any) -> Any:
        norm = original(self)
        if not isinstance(norm, torch.Tensor) or Phase.OPTIMIZER not in phases.stack:
            return norm
        if norm.is_cuda and torch.cuda.is_current_stream_capturing():
            return norm.as_subclass(_InAGraph)
        return norm if callers.onlooker() else late.Late(norm)

    return get_grad_norm


PATCH = Patch(
    name="grad-norm",
    reason="Without Transformer Engine the gradient norm is read on the host, up to once a shard.",
    swaps=(
        Swap(
            f"{_CLIP_GRADS}:get_grad_norm_fp32",
            _get_norm,
            needs=("l2_norm_impl", "multi_tensor_applier"),
            parameters=("grads_for_norm", "grad_stats_parallel_group"),
        ),
        Swap(
            f"{_CLIP_GRADS}:clip_grad_by_total_norm_fp32",
            _clip,
            parameters=("parameters", "max_norm", "total_norm"),
        ),
        Swap("megatron.core.optimizer.optimizer:ChainedOptimizer.get_grad_norm", _chained_norm),
    ),
    requires=("phases",),
    needs_loop=True,
)
