"""Names the module in which a request for memory failed, with no hook on any module."""

import re
import traceback
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from megatron.hotpath.job.loops import CORE, LOOPS

_WRAPPERS = re.compile(r"^(module(\.|$))+")  # DistributedDataParallel and Float16Module
_MOST_NODES = 200


class BackwardNode(NamedTuple):
    """The operation that autograd is running, and the nearest weight that leads to it."""

    name: str
    weight_id: int | None = None
    is_own_weight: bool = False


class Place(NamedTuple):
    module: str
    is_before: bool = False  # the request was in an operation with no weights that follows `module`


def backward_node() -> BackwardNode | None:
    """Return what autograd is running on this thread, or None outside a backward pass."""
    if (node := torch._C._current_autograd_node()) is None:
        return None
    queue = deque([(node, True)])
    for _ in range(_MOST_NODES):
        if not queue:
            break
        each, direct = queue.popleft()
        if isinstance(weight := getattr(each, "variable", None), torch.nn.Parameter):
            return BackwardNode(node.name(), id(weight), direct)
        direct = direct and (each is node or each.name() == "TBackward0")  # `weight.t()`
        queue += [(earlier, direct) for earlier, _ in each.next_functions if earlier is not None]
    return BackwardNode(node.name())


def at_fault(error: BaseException, node: BackwardNode | None) -> Place:
    """Return the innermost module in the error's traceback, or else that of autograd's node."""
    running = list(_modules_in(error))
    roots = [chunk for loop in (*LOOPS, CORE) for chunk in loop.model() if chunk is not None]
    # A module that is still being built has no list of children until its base class has made one.
    named = [
        (_WRAPPERS.sub("", name), module)
        for root in roots or running[:1]
        if isinstance(root, torch.nn.Module) and hasattr(root, "_modules")
        for name, module in root.named_modules()
    ]
    names = {id(module): name for name, module in named}
    if running:
        known = next(filter(None, (names.get(id(module)) for module in reversed(running))), "")
        return Place(known if known and roots else type(running[-1]).__name__)
    for name, module in named if node else ():
        if node and any(id(weight) == node.weight_id for weight in module.parameters(False)):
            return Place(name, not node.is_own_weight)
    return Place("")


def _modules_in(error: BaseException) -> Iterator[Any]:
    """Yield the modules that were being called or built, outermost first."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name in ("_call_impl", "__init__"):
            module = frame.f_locals.get("self")
            if isinstance(module, torch.nn.Module):
                yield module
