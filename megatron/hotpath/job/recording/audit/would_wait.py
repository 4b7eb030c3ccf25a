"""Without a GPU: the operations that would wait for one.

Every tensor is on the CPU here, so we follow those that would be there on a GPU machine too: made
with no device named, or fetched with `.cpu()`, and whatever is computed from such tensors alone.
Reading them is free. A tensor from before the audit is taken to be on the device.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.recording.audit.ledger import Ledger
from megatron.hotpath.job.step import host_order, late, phases

_READS = {
    *("item", "tolist", "is_nonzero", "equal", "allclose", "__contains__", "__repr__"),
    *("__bool__", "__int__", "__float__", "__index__", "__format__"),
    # The shape of their result depends on the data.
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
}
_FROM_DATA = ("tensor", "as_tensor")
_FACTORIES = (*_FROM_DATA, "from_numpy", "empty", "zeros", "ones", "full", "arange")
_MOVES = ("to", "cuda", "cpu")
_WRAPPED_METHODS = (*_MOVES, "type")
_HOST_CODE = (
    "/torch/optim/",  # step counters
    "/torch/utils/data/",
    "/tensor_parallel/random.py",  # the state of the CPU's generator
    host_order.__file__,  # it asks `is_cuda`, and so takes another branch here
)
# Equal to "cpu", but not the object that a program's own "cpu" is.
_THE_DEVICE = "".join(("c", "pu"))


def _is_host(device: Any) -> bool:
    """A `torch.device` is most likely some tensor's `.device`, and so stands for the GPU."""
    return device is None or (device == "cpu" and device is not _THE_DEVICE)


def _in_host_code() -> bool:
    if Phase.DATA in phases.stack:
        return True
    frame = sys._getframe()
    while frame.f_back and (frame.f_code.co_filename == __file__ or _is_dispatch(frame)):
        frame = frame.f_back
    return any(part in frame.f_code.co_filename for part in _HOST_CODE)


def _is_dispatch(frame: Any) -> bool:
    code = frame.f_code
    return code.co_name == "__torch_function__" or code.co_filename.endswith(
        ("/torch/overrides.py", "/torch/_tensor.py")
    )


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class _Follower(TorchFunctionMode):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger
        self._host = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # torch hands us a method's outermost wrapper, which this call has been through already.
        for method in _WRAPPED_METHODS:
            if func is getattr(torch.Tensor, method):
                func = getattr(torch._C.TensorBase, method)
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        inputs = _tensors((args, kwargs))
        on_device = [tensor for tensor in inputs if tensor not in self._host]
        if name == "copy_" and len(on_device) == 1:
            waits = not (kwargs.get("non_blocking") or any(args[2:]))
        elif name == "__getitem__":
            masks = [index for index in _tensors(args[1:]) if index.dtype is torch.bool]
            waits = any(mask not in self._host for mask in masks)
        else:
            waits = name in _READS and bool(on_device)
        with self._waiting(name.strip("_"), waits):
            result = func(*args, **kwargs)
        if not on_device and _is_host(kwargs.get("device")):
            for tensor in _tensors(result):
                self._host[tensor] = True
        return result

    def _waiting(self, name: str, waits: bool) -> contextlib.AbstractContextManager[None]:
        counts = waits and not _in_host_code()
        return self._ledger.wait(name) if counts else contextlib.nullcontext()

    def _place(self, tensor: torch.Tensor, host: bool) -> torch.Tensor:
        if host:
            self._host[tensor] = True
        else:
            self._host.pop(tensor, None)
        return tensor

    # These wrap from the outside: by the time a call reaches the mode, every device is "cpu".

    def factory(self, original: Function, name: str) -> Function:
        @functools.wraps(original)
        def make(*args: Any, **kwargs: Any) -> Any:
            device = kwargs.get("device")
            source = args[0] if args and isinstance(args[0], torch.Tensor) else None
            from_host = source is None or source in self._host
            host = from_host if device is None else _is_host(device)
            # A mode above ours, such as late-logging's, decides for itself how the data travels.
            copies = name in _FROM_DATA and torch.overrides._get_current_function_mode() is self
            with self._waiting(name, copies and host != from_host):
                return self._place(original(*args, **kwargs), host)

        return make

    def mover(self, original: Function, name: str) -> Function:
        def move(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            device = kwargs.get("device", args[0] if args else None)
            if name == "to" and not isinstance(device, str | int | torch.device):
                return original(tensor, *args, **kwargs)
            host = name == "cpu" or (name == "to" and _is_host(device))
            moves = host != (tensor in self._host)
            blocking = not (kwargs.get("non_blocking") or any(a is True for a in args))
            with self._waiting(name, moves and blocking):
                result = original(tensor, *args, **kwargs)
            if moves and result is tensor:
                if tensor.requires_grad:  # an alias would change the graph
                    return tensor
                result = tensor.detach()  # the copy and its source are in different places
            return self._place(result, host)

        return move

    def inside(self, original: Function) -> Function:
        """A mode is off during the call that it handles, and `backward` is such a call."""

        def run(*args: Any, **kwargs: Any) -> Any:
            on = self in torch.overrides._get_current_function_mode_stack()
            with contextlib.nullcontext() if on else self:
                return original(*args, **kwargs)

        return run


@contextlib.contextmanager
def on_a_cpu(ledger: Ledger) -> Iterator[None]:
    follower = _Follower(ledger)
    with contextlib.ExitStack() as undo:

        def replace(owner: Any, name: str, value: Any) -> None:
            undo.enter_context(mock.patch.object(owner, name, value))

        for name in _FACTORIES:
            replace(torch, name, follower.factory(getattr(torch, name), name))
        for name in _MOVES:
            replace(torch.Tensor, name, follower.mover(getattr(torch.Tensor, name), name))
        replace(torch.cuda, "current_device", lambda: _THE_DEVICE)
        replace(late, "device", lambda: _THE_DEVICE)
        backward = follower.inside(torch.autograd._engine_run_backward)
        replace(torch.autograd, "_engine_run_backward", backward)
        with follower:
            yield
