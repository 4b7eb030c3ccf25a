"""Caches Transformer Engine's answer to how queries, keys and values lie in memory.

Transformer Engine works that out in Python in every layer, from shapes, strides, offsets and shared
storage. If it has no kernel for the layout, it makes the tensors contiguous and starts again.
We look the layout up by the same facts, and repeat only the copies.
"""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import ITSELF, Patch, Swap

_MOST_LAYOUTS = 1024  # packed sequences can bring a new length in every microbatch


def remembering(original: Function) -> Function:
    # The layout's name, whether the tensors were copied, and the rest of the result.
    layouts: dict[Any, tuple[str, bool, tuple[Any, ...]]] = {}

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
        if layout := layouts.get(key):
            name, copied, rest = layout
            return (name, *([t.contiguous() for t in given] if copied else given), *rest)

        name, *after = result = original(*given, **kwargs)
        kept = [new is old for new, old in zip(after, given, strict=False)]
        as_expected = all(kept) or kept == [t.is_contiguous() for t in given]
        if as_expected and len(layouts) < _MOST_LAYOUTS and all(type(x) is str for x in after[3:]):
            layouts[key] = name, not all(kept), tuple(after[3:])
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
            stands_for=(ITSELF,),
        ),
    ),
)
