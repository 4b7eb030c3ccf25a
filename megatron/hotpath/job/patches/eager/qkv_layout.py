"""Transformer Engine's verdict on how queries, keys and values lie in memory, remembered.

It works that out in Python in every layer, from shapes, strides, offsets and which of the three
share a storage. If it knows no kernel for the layout, it makes them contiguous and starts again.
We look the verdict up by the same facts, and repeat only the copies.
"""

import functools
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Patch, Swap

_MOST_LAYOUTS = 1024  # packed sequences can bring a new length in every microbatch


def remembering(original: Function, module: ModuleType | None = None) -> Function:
    # The layout's name, whether the tensors were copied, and the rest of the result.
    verdicts: dict[Any, tuple[str, bool, tuple[Any, ...]]] = {}

    @functools.wraps(original)
    def get_qkv_layout(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        given = q, k, v
        if (
            is_compiling()
            or args
            or kwargs.get("inference_params") is not None
            or not (type(q) is type(k) is type(v) is Tensor)
        ):
            return original(*given, *args, **kwargs)
        a, b, c = [t.untyped_storage().data_ptr() for t in given]
        places = [(t.shape, t.stride(), t.storage_offset()) for t in given]
        key = (a == b, a == c, b == c, *places, *kwargs.items())
        if verdict := verdicts.get(key):
            name, copied, rest = verdict
            return (name, *([t.contiguous() for t in given] if copied else given), *rest)

        name, *after = result = original(*given, **kwargs)
        kept = [new is old for new, old in zip(after, given, strict=False)]
        as_expected = all(kept) or kept == [t.is_contiguous() for t in given]
        if as_expected and len(verdicts) < _MOST_LAYOUTS and all(type(x) is str for x in after[3:]):
            verdicts[key] = name, not all(kept), tuple(after[3:])
        return result

    return get_qkv_layout


PATCH = Patch(
    name="qkv-layout",
    reason="Transformer Engine works out the same memory layout in every layer.",
    swaps=(
        Swap(
            "transformer_engine.pytorch.attention.dot_product_attention.utils:get_qkv_layout",
            remembering,
            parameters=("q", "k", "v"),
            optional=True,
        ),
    ),
)
