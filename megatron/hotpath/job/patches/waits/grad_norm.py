"""Computes the gradient norm, and clips, without reading the GPU.

With a current Transformer Engine, upstream keeps the norm on the device, and we only spare Core
0.18 from reading it to compare it with infinity, which also lets that Core capture its optimizer.

With Apex it reads the norm once, and with neither once more for every parameter shard. It then
takes the root and the clipping factor in Python, that is in float64. We do the same arithmetic on
the device, so gradients and losses keep every bit.

Only Megatron's own loop gets a lazy norm. Where user code can see the norm, we read it once.
"""

import functools
import inspect
import math
import sys
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import ITSELF, Patch, Swap
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.loops import LOOPS
from megatron.hotpath.job.patches.waits import host_order
from megatron.hotpath.job.step import frames, lazy, phases
from megatron.hotpath.job.step.device import device_scalar, is_capturing

_CLIP_GRADS = "megatron.core.optimizer.clip_grads"
_OPTIMIZER = "megatron.core.optimizer.optimizer"
# These hold the norm on its way to the loop.
_CALLERS = (
    *(f"{_OPTIMIZER}:MegatronOptimizer.{name}" for name in ("get_grad_norm", "clip_grad_norm")),
    *(f"{_OPTIMIZER}:{kind}Optimizer.step" for kind in ("Chained", "MixedPrecision", "FP32")),
    f"{_OPTIMIZER}:ChainedOptimizer.get_grad_norm",
    "megatron.core.optimizer.optimizer_cuda_graph:OptimizerCudaGraphWrapper.__call__",
)
_ON_EITHER_PATH = ("to_local_if_dtensor", "local_multi_tensor_applier")
_EPSILON = 1e-6  # what upstream adds to the norm before dividing


class _LazyTensor(lazy.LazyScalar):
    """A norm that upstream holds as a tensor, and so clips with in float32."""


def _keeps_it_on_device(module: ModuleType) -> bool:
    return getattr(module, "multi_tensor_scale_tensor_impl", None) is not None


def _scales_as_we_do(module: ModuleType) -> bool:
    """Return whether Megatron clips with Apex's kernel or its own function, and not a fork's."""
    scale, local = module.multi_tensor_scale_impl, getattr(module, "local_multi_tensor_scale", None)
    return isinstance(scale, BuiltinFunctionType) or (scale is local and _applies_locally(module))


def _applies_locally(module: ModuleType) -> bool:
    return module.multi_tensor_applier is getattr(module, "local_multi_tensor_applier", None)


def _local_norm(module: ModuleType, grads: list[torch.Tensor]) -> torch.Tensor:
    if not grads:
        return device_scalar(0, torch.float32)
    local = getattr(module, "local_multi_tensor_l2_norm", None)
    if module.l2_norm_impl is not local or not _applies_locally(module):  # Apex, or a fork's
        overflow = device_scalar(0, torch.int32)
        return module.multi_tensor_applier(module.l2_norm_impl, overflow, [grads], False)[0]
    return host_order.norm_of(grads)


def _get_norm(original: Function, module: ModuleType) -> Function:
    def get_grad_norm_fp32(grads_for_norm: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            _keeps_it_on_device(module)
            or Phase.OPTIMIZER not in phases.stack
            or args
            or kwargs.keys() != {"grad_stats_parallel_group"}  # how Megatron asks for the 2-norm
            or not isinstance(grads_for_norm, list)
            or not host_order.can_combine(grads_for_norm)
        ):
            return original(grads_for_norm, *args, **kwargs)
        squares = _local_norm(module, grads_for_norm) ** 2.0
        torch.distributed.all_reduce(squares, group=kwargs["grad_stats_parallel_group"])
        return frames.lazy_or_float(squares.double().sqrt())

    return get_grad_norm_fp32


def _clip(original: Function, module: ModuleType) -> Function:
    signature = inspect.signature(original)

    def clip_grad_by_total_norm_fp32(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        norm = given["total_norm"]
        if not isinstance(norm, lazy.LazyScalar):
            return original(*args, **kwargs)
        if isinstance(norm, _LazyTensor):
            return original(**given | {"total_norm": norm.tensor.float()})
        grads = [grad for p in given["parameters"] if (grad := p.grad) is not None]
        usual = grads and host_order.can_combine(grads) and _scales_as_we_do(module)
        if given.get("use_decoupled_grad") or not usual:
            return original(**given | {"total_norm": float(norm)})
        # `number / tensor` would multiply by a reciprocal, which rounds twice.
        factor = torch.full_like(norm.tensor, given["max_norm"]) / (norm.tensor + _EPSILON)
        factor = torch.where(factor < 1, factor, 1.0)  # as upstream, a NaN norm scales nothing
        with torch.no_grad():
            torch._foreach_mul_(grads, factor.float().reshape(()))

    return clip_grad_by_total_norm_fp32


@functools.cache
def _in_a_graph() -> type:
    class InAGraph(torch.Tensor):
        """The norm under --optimizer-cuda-graph, which is one tensor and may not be read."""

        __torch_function__ = torch._C._disabled_torch_function_impl

        def __gt__(self, other: Any) -> Any:
            return False if isinstance(other, float) and other == math.inf else self.gt(other)

    return InAGraph


def _combined(optimizers: list[Any]) -> Any:
    """Return the norm over optimizers that each sum theirs over another group of ranks."""
    norms = (optimizer.get_grad_norm() for optimizer in optimizers)
    terms = [n.tensor if isinstance(n, lazy.LazyScalar) else n for n in norms if n is not None]
    squares = sum(term**2 for term in terms)
    if isinstance(squares, torch.Tensor):
        return lazy.LazyScalar(squares.double().sqrt())
    return math.sqrt(squares)


def _chained_norm(original: Function, module: ModuleType) -> Function:
    step = module.ChainedOptimizer.step
    has_threshold = frames.mentions(step, "grad_norm_skip_threshold")
    compares_with_infinity = has_threshold and not frames.mentions(step, "isfinite")
    in_a_graph = _in_a_graph()
    on_device = _keeps_it_on_device(sys.modules[_CLIP_GRADS])
    combines_on_host = not (on_device and frames.mentions(original, "float64"))

    def get_grad_norm(self: Any) -> Any:
        if Phase.OPTIMIZER not in phases.stack:
            return original(self)
        members = self.chained_optimizers
        # Dense layers and experts. Python adds three or more floats with a correction term.
        if (
            combines_on_host
            and len(members) == 2
            and not any(hasattr(member, "chained_optimizers") for member in members)
            and not self.grads_states_parallel_group_is_shared()
            and not (is_capturing() or frames.user_code_that_sees_result())
        ):
            return _combined(members)
        norm = original(self)
        if not (compares_with_infinity and isinstance(norm, torch.Tensor)):
            return norm
        if is_capturing():
            return norm.as_subclass(in_a_graph)
        return norm if frames.user_code_that_sees_result() else _LazyTensor(norm)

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
            stands_for=(
                ITSELF,
                "get_data_parallel_group_if_dtensor",
                "local_multi_tensor_l2_norm",
                *_ON_EITHER_PATH,
            ),
            trusts=_CALLERS,
        ),
        Swap(
            f"{_CLIP_GRADS}:clip_grad_by_total_norm_fp32",
            _clip,
            needs=("multi_tensor_scale_impl",),
            parameters=("parameters", "max_norm", "total_norm"),
            stands_for=(ITSELF, "local_multi_tensor_scale", *_ON_EITHER_PATH),
        ),
        Swap(
            f"{_OPTIMIZER}:ChainedOptimizer.get_grad_norm",
            _chained_norm,
            needs=("ChainedOptimizer.grads_states_parallel_group_is_shared",),
            stands_for=(ITSELF,),
        ),
        # It acts only in the optimizer's phase, which the loop's `train_step` marks.
        *(missing for loop in LOOPS for missing in loop.requiring("train_step")),
    ),
    requires=("phases",),
    needs_loop=True,
)
