"""Names NVTX ranges without `inspect`, and keeps them balanced.

Up to Core 0.20, an unnamed push or pop names itself after its caller through
`inspect.getframeinfo` and `getmodule`: a `stat` each, 24 times per layer and microbatch. The
caller's frame already holds both parts of the name. The strings are upstream's.

Every Core also keeps one stack for all threads, and raises when a pop finds another name on top,
as it does after any exception inside a layer. step/ranges.py avoids both.
"""

import re
from collections.abc import Callable
from sys import _getframe
from types import ModuleType
from typing import Any

from megatron.hotpath.engine import ITSELF, Patch, Swap
from megatron.hotpath.job.step import ranges

# After a graph break, torch.compile runs the rest of a function under a name of its own.
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+)_at_\d+")

_names: dict[tuple[str, str, Any], str] = {}


def _remember(key: tuple[str, str, Any]) -> str:
    module, function, suffix = key
    while resumed := _RESUMED.fullmatch(function):
        function = resumed[1]
    name = _names[key] = f"{module}.{function}" + ("" if suffix is None else f".{suffix}")
    return name


# These two run thousands of times a step, so the common case is written out in each, and they
# read the caller's frame themselves.


def _push(original: Any, module: ModuleType) -> Callable[..., None]:
    switches, switch, thread, calls = vars(module), ranges.SWITCH, ranges.thread, ranges.calls

    def nvtx_range_push(msg: str | None = None, suffix: Any = None) -> None:
        if not switches[switch]:
            return
        if msg is not None:
            ranges.push(msg if suffix is None else f"{msg}.{suffix}")
            return
        frame = _getframe(1)
        key = (frame.f_globals["__name__"], frame.f_code.co_name, suffix)
        name = _names.get(key) or _remember(key)
        calls.range_push(name)
        thread.names.append(name)

    return nvtx_range_push


def _pop(original: Any) -> Callable[..., None]:
    thread, calls = ranges.thread, ranges.calls

    def nvtx_range_pop(msg: str | None = None, suffix: Any = None) -> None:
        names = thread.names
        if not names:
            return
        if msg is None:
            frame = _getframe(1)
            key = (frame.f_globals["__name__"], frame.f_code.co_name, suffix)
            name = _names.get(key) or _remember(key)
        else:
            name = msg if suffix is None else f"{msg}.{suffix}"
        if names[-1] == name and not thread.closers:
            names.pop()
            calls.range_pop()
        else:
            ranges.pop(name)

    return nvtx_range_pop


PATCH = Patch(
    name="nvtx-names",
    reason="NVTX ranges share one stack across threads and, up to Core 0.20, call stat.",
    swaps=tuple(
        Swap(
            f"{ranges.SWITCH_MODULE}:{name}",
            replace,
            needs=(ranges.SWITCH,),
            parameters=("msg", "suffix"),
            stands_for=(ITSELF, "_nvtx_range_get_func_path"),
        )
        for name, replace in (("nvtx_range_push", _push), ("nvtx_range_pop", _pop))
    ),
)
