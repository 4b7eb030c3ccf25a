"""Calls flash-attn's kernels without going through torch's dispatcher.

flash-attn registers four Python functions as custom operators, so that `torch.compile` can trace
them. In an eager step, each call then crosses the dispatcher two or three times to get back to
Python. We call the registered function itself, unless something may be watching the operator.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import NotNeeded, Patch, Swap

_OPERATORS = ("forward", "backward", "varlen_forward", "varlen_backward")


def _is_watched() -> bool:
    """Return whether autograd, a mode, a transform or the profiler would see an operator."""
    return (
        torch.is_grad_enabled()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._len_torch_function_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch.autograd._profiler_enabled()
    )


def _replace(original: Any, module: ModuleType) -> Function:
    name = getattr(original, "_qualified_op_name", "").partition("::")[2]
    # An operator's kernels by device. Each is looked up when it is called, as torch does.
    kernels = getattr(getattr(module, name, None), "_backend_fns", None)
    if kernels is None:
        raise NotNeeded("flash-attn's functions are not custom operators")
    _is_watched()  # raises now if torch's private APIs have changed

    def operator(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or _is_watched() or not _are_plain(args):
            return original(*args, **kwargs)
        return kernels["cuda"](*args, **kwargs)

    return operator


def _are_plain(args: tuple[Any, ...]) -> bool:
    """Return whether the call has tensors, and all are ordinary ones on the GPU."""
    return {(type(arg), arg.is_cuda) for arg in args if isinstance(arg, Tensor)} == {(Tensor, True)}


PATCH = Patch(
    name="flash-calls",
    reason="Each call of flash-attn's kernels crosses torch's dispatcher to get back to Python.",
    swaps=tuple(
        Swap(
            f"flash_attn.flash_attn_interface:_wrapped_flash_attn_{name}",
            _replace,
            optional=True,
            aliases=False,
        )
        for name in _OPERATORS
    ),
)
