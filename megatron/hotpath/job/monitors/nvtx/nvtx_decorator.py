"""Makes `nvtx_decorator` work the same on every Core.

Up to Core 0.17 it tests the switch as it decorates, which is at import, so it never fires. From
0.18 it has no `color`, and when the function raises with an inner range open, its pop raises a
name mismatch on top of the real error (out of memory, say).
"""

import functools
from types import ModuleType
from typing import Any

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import ITSELF, Patch, Swap
from megatron.hotpath.job.step import ranges


def _replace(original: Function, module: ModuleType) -> Function:
    switches, switch = vars(module), ranges.SWITCH

    def nvtx_decorator(message: str | None = None, color: str | int | None = None) -> Function:
        def decorate(function: Function) -> Function:
            name = message or f"{function.__module__}.{function.__name__}"

            @functools.wraps(function)
            def in_range(*args: Any, **kwargs: Any) -> Any:
                if not switches[switch]:
                    return function(*args, **kwargs)
                depth = ranges.push(name, color)
                try:
                    return function(*args, **kwargs)
                finally:
                    ranges.close_to(depth)

            return in_range

        return decorate

    return nvtx_decorator


PATCH = Patch(
    name="nvtx-decorator",
    reason="nvtx_decorator never fires up to Core 0.17, and from 0.18 can bury an exception.",
    swaps=(
        Swap(
            f"{ranges.SWITCH_MODULE}:nvtx_decorator",
            _replace,
            needs=(ranges.SWITCH,),
            stands_for=(
                ITSELF,
                "_nvtx_decorator_get_func_path",
                "nvtx_range_push",
                "nvtx_range_pop",
            ),
        ),
    ),
    if_late="installed after Megatron's import: what Core 0.17 or earlier decorated has no range",
)
