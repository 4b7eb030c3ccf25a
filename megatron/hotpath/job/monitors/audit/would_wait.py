"""Finds, in a job on a CPU, the operations that would wait for a GPU.

Every tensor is on the CPU here, so we track the tensors that would be on the host in a GPU job too:
those made with no device named or fetched with `.cpu()`, and whatever is computed from such tensors
alone. Reading them is free. A tensor from before the audit is taken to be on the device.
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
from megatron.hotpath.job.monitors.audit.sites import SiteCounter
from megatron.hotpath.job.step import phases, stacks
from megatron.hotpath.job.step.device import CPU_AS_DEVICE

_READS = {
    *("item", "tolist", "is_nonzero", "equal", "allclose", "__contains__", "__repr__"),
    *("__bool__", "__int__", "__float__", "__index__", "__format__"),
    # The shape of these functions' results depends on the data.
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
)


def _is_host(device: Any) -> bool:
    """Return whether a `device` argument would mean the host in a GPU job.

    A `torch.device` is most likely some tensor's `.device`, and so stands for the GPU.
    """
    return device is None or (device == "cpu" and device is not CPU_AS_DEVICE)


def _in_host_code() -> bool:
    """Return whether the caller is code whose tensors stay on the host in a GPU job."""
    if Phase.DATA in phases.stack:
        return True
    frame = sys._getframe()
    while frame.f_back and (frame.f_code.co_filename == __file__ or _is_dispatch(frame)):
        frame = frame.f_back
    file = frame.f_code.co_filename
    return stacks.has_role(file, stacks.Role.HOST_ONLY) or any(part in file for part in _HOST_CODE)


def _is_dispatch(frame: Any) -> bool:
    code = frame.f_code
    return code.co_name == "__torch_function__" or code.co_filename.endswith(
        ("/torch/overrides.py", "/torch/_tensor.py")
    )


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class _HostTensorTracker(TorchFunctionMode):
    def __init__(self, counter: SiteCounter) -> None:
        super().__init__()
        self._counter = counter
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
        return self._counter.wait(name) if counts else contextlib.nullcontext()

    def _place(self, tensor: torch.Tensor, host: bool) -> torch.Tensor:
        if host:
            self._host[tensor] = True
        else:
            self._host.pop(tensor, None)
        return tensor

    # `factory` and `mover` wrap torch's functions from the outside, since every device has become
    # "cpu" by the time a call reaches the mode.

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

    def keeping_the_mode_on(self, original: Function) -> Function:
        """Wrap a function so that this mode is on inside it.

        torch turns a mode off during the call that the mode handles, and `backward` is such a call.
        """

        def run(*args: Any, **kwargs: Any) -> Any:
            on = self in torch.overrides._get_current_function_mode_stack()
            with contextlib.nullcontext() if on else self:
                return original(*args, **kwargs)

        return run


@contextlib.contextmanager
def on_a_cpu(counter: SiteCounter) -> Iterator[None]:
    tracker = _HostTensorTracker(counter)
    with contextlib.ExitStack() as undo:

        def replace(owner: Any, name: str, value: Any) -> None:
            undo.enter_context(mock.patch.object(owner, name, value))

        for name in _FACTORIES:
            replace(torch, name, tracker.factory(getattr(torch, name), name))
        for name in _MOVES:
            replace(torch.Tensor, name, tracker.mover(getattr(torch.Tensor, name), name))
        backward = tracker.keeping_the_mode_on(torch.autograd._engine_run_backward)
        replace(torch.autograd, "_engine_run_backward", backward)
        with tracker:
            yield
