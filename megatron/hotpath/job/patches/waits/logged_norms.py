"""Keeps the parameter norm and the count of zeros on the GPU until the next read.

With --log-params-norm and --log-num-zeros-in-grad, upstream sums each number over the ranks and
reads it at once, only to log it. Its functions still run, with the same collectives. We make
 `item()` on a tensor that they have summed return a lazy scalar.

Without Transformer Engine or Apex, upstream also reads each parameter's norm, and combines them on
the host. We do those additions on the GPU, in the host's order.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function, shadowed
from megatron.hotpath.engine import ITSELF, Call, Patch, Swap
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.loops import LOOPS, Loop
from megatron.hotpath.job.patches.waits import host_order, nonzeros, uploads
from megatron.hotpath.job.step import frames, lazy, phases
from megatron.hotpath.job.step.device import is_capturing

_COUNT_ZEROS = "megatron.core.optimizer.clip_grads:count_zeros_fp32"
_OPTIMIZER = "megatron.core.optimizer.optimizer"

_in_params_norm = False


class _Count(lazy.LazyScalar):
    """A count of zeros. Chained optimizers add theirs up, which is exact in float64."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor, float if tensor.is_floating_point() else int)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, _Count | int):
            return _Count(self.tensor + getattr(other, "tensor", other))
        return self.get() + other

    __radd__ = __add__


class _SumOfSquares(lazy.LazyScalar):
    def __pow__(self, power: float) -> lazy.LazyScalar:
        return self.then(lambda value: value**power)  # on the host, so that it rounds as stock's


@contextlib.contextmanager
def _reading_sums_lazily(kind: Callable[[torch.Tensor], lazy.LazyScalar]) -> Iterator[None]:
    all_reduce = torch.distributed.all_reduce

    def marking(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if type(tensor) is torch.Tensor and tensor.numel() == 1 and "item" not in vars(tensor):
            item = functools.partial(frames.lazy_or_float, tensor, kind)
            marks.enter_context(shadowed(tensor, "item", item))
        return all_reduce(tensor, *args, **kwargs)

    with contextlib.ExitStack() as marks, shadowed(torch.distributed, "all_reduce", marking):
        yield


@contextlib.contextmanager
def _keeping_the_count_on_device(count_zeros: Function) -> Iterator[None]:
    with _reading_sums_lazily(_Count), contextlib.ExitStack() as together:
        if frames.mentions(count_zeros, "int64"):  # a sum in float32 would depend on its order
            together.enter_context(nonzeros.counting_together(_COUNT_ZEROS))
        yield


def _zeros(call: Call) -> contextlib.AbstractContextManager[None] | None:
    in_the_update = Phase.OPTIMIZER in phases.stack and not is_capturing()
    if in_the_update and not frames.user_wrapper_of(call.function):
        return _keeping_the_count_on_device(call.function)
    return None


@contextlib.contextmanager
def _keeping_the_norm_on_device() -> Iterator[None]:
    global _in_params_norm
    before, _in_params_norm = _in_params_norm, True
    try:
        with _reading_sums_lazily(_SumOfSquares), uploads.FillingScalars():
            yield
    finally:
        _in_params_norm = before


def _params_norm(loop: Loop, call: Call) -> contextlib.AbstractContextManager[None] | None:
    if loop.running and not frames.user_wrapper_of(call.function):
        return _keeping_the_norm_on_device()
    return None


def _local_norm(original: Function) -> Function:
    def local_multi_tensor_l2_norm(size: Any, flag: Any, lists: Any, *rest: Any) -> Any:
        if _in_params_norm and len(lists) == 1 and host_order.can_combine(lists[0]):
            with torch.no_grad():
                return host_order.norm_of(lists[0]), None
        return original(size, flag, lists, *rest)

    return local_multi_tensor_l2_norm


PATCH = Patch(
    name="logged-norms",
    reason="The parameter norm and the count of zeros are read from the GPU only to be logged.",
    swaps=(
        Swap(
            _COUNT_ZEROS,
            hook=_zeros,
            provides="a lazy count of zeros",
            trusts=(
                _COUNT_ZEROS,
                *(f"{_OPTIMIZER}:{kind}Optimizer.count_zeros" for kind in ("Megatron", "Chained")),
            ),
        ),
        Swap(
            "megatron.core.utils:local_multi_tensor_l2_norm",
            _local_norm,
            provides="a lazy parameter norm without Transformer Engine",
            stands_for=(ITSELF,),
        ),
        *(
            loop.hook(
                "params_norm",
                _params_norm,
                provides="a lazy parameter norm",
                trusts=tuple(filter(None, [loop.functions.params_norm])),
            )
            for loop in LOOPS
        ),
    ),
    requires=("phases",),
    needs_loop=True,
)
