"""Room on Python's stack, so that a call inside a layer never maps memory.

CPython keeps frames in blocks of 16 KiB. A call that does not fit maps a new block, and unmaps it
on return. Megatron's layers run several blocks deep, so every call that happens to cross a boundary
costs two system calls and a page fault, in each layer and microbatch. Which calls do depends on
every frame above them, ours included.

A block is doubled until the frame that asked for it fits. So the loop runs under one frame of just
over half a large block, and all of Megatron's frames fit in the rest.
"""

import functools
from types import ModuleType
from typing import Any

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job.hosts.host import Host

_SLOTS = 2**15  # of 8 bytes. They are never written, so they take no memory


def with_room(function: Function) -> Function:
    @functools.wraps(function)
    def roomy(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    roomy.__code__ = roomy.__code__.replace(co_stacksize=_SLOTS)  # type: ignore[attr-defined]
    return roomy


def swaps(host: Host) -> tuple[Swap, ...]:
    def replace(original: Function, module: ModuleType) -> Function:
        return with_room(original)

    return (Swap(host.functions.train, replace),)


PATCH = Patch(
    name="stack-room",
    reason="Python maps and unmaps stack memory hundreds of times in a step.",
    swaps=(),
)
