"""Compute the results of torch's CUDA operations on the CPU, for --values.

Each operation first runs as usual, with its allocations, launches and waits. It is then computed on
the CPU, into the same memory. Under graph capture, it is computed at each replay instead.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from simulated import cpu_forms, library

_CPU = torch.device("cpu")
_CUDA_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
# These operations launch no kernel, or only copy existing data.
_NOTHING_TO_COMPUTE = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_", "resize_"),
    *("record_stream", "is_pinned", "_local_scalar_dense", "_unsafe_view", "lift_fresh"),
}
# On CUDA, these operations read their output's size from memory that a kernel should have written.
_SIZED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"}
_INDEXED_WRITES = {"index_put", "index_put_", "_index_put_impl_"}

_recording: Any = None  # the computations of the graph under capture
_calls_recorded = 0  # how many of the library's captured NCCL calls are in a recording
_captured_draws = itertools.count()


def on_host(item: Any) -> Any:
    """Return `item` with a CPU view in place of each CUDA tensor.

    The views do not keep the memory alive, just as a CUDA graph does not.
    """
    if isinstance(item, torch.Tensor):
        if not item.is_cuda:  # a kernel takes a CPU scalar by value, so a graph keeps that value
            return item.clone() if _recording is not None and item.dim() == 0 else item
        memory = item.untyped_storage()
        memory = torch._C._construct_storage_from_data_pointer(
            memory.data_ptr(), _CPU, memory.nbytes()
        )
        view = torch.empty(0, dtype=item.dtype, device=_CPU)
        return view.set_(memory, item.storage_offset(), item.shape, item.stride())
    if isinstance(item, list | tuple):
        return [on_host(part) for part in item]
    if isinstance(item, dict):
        return {name: on_host(part) for name, part in item.items()}
    if isinstance(item, torch.device):
        return _CPU
    return None if isinstance(item, torch.Generator) else item


def _tensors(item: Any) -> list[Tensor]:
    if isinstance(item, list | tuple):
        return [tensor for part in item for tensor in _tensors(part)]
    return [item] if isinstance(item, torch.Tensor) else []


@contextlib.contextmanager
def computed_here() -> Iterator[None]:
    """Tell the library to accept the kernels in this block, because Python computes them."""
    library.computed_in_python(+1)
    try:
        yield
    finally:
        library.computed_in_python(-1)


def _record_nccl_calls() -> None:
    global _calls_recorded
    calls = range(_calls_recorded, library.captured_calls.value)
    _recording.extend(functools.partial(library.repeat_call, index) for index in calls)
    _calls_recorded = calls.stop


def compute(function: Callable[..., Any], *arguments: Any) -> None:
    """Call `function` on CPU views of the arguments: now, or under capture at each replay."""
    with _disable_current_modes(), torch.no_grad():
        computation = functools.partial(function, *on_host(arguments))
        if _recording is not None and torch.cuda.is_current_stream_capturing():
            _record_nccl_calls()
            _recording.append(computation)
        else:
            computation()


def kernel(function: Callable[..., Any], *arguments: Any) -> None:
    """Launch one kernel. With values, `function` writes its results into the arguments."""
    with computed_here():
        library.kernel(torch.cuda.current_stream().cuda_stream)
    if library.has_values.value:
        compute(function, *arguments)


def write_gradients(
    targets: list[Tensor], forward: Callable[..., Any], inputs: list[Tensor], output_gradient: Any
) -> None:
    """Write the results of a backward kernel into `targets`, by differentiating `forward`."""
    autograd = torch._C.DispatchKey.AutogradFunctionality  # which is off inside an operation
    with torch._C._SetExcludeDispatchKeyGuard(autograd, False), torch.enable_grad():
        leaves = [tensor.detach().float().requires_grad_() for tensor in inputs]
        gradients = torch.autograd.grad(forward(*leaves), leaves, output_gradient.float())
    for target, gradient in zip(targets, gradients, strict=True):
        target.copy_(gradient)


def _seeds(kwargs: Any) -> Iterator[int]:
    """Return seeds that follow the CUDA generator's state, so that Megatron's RNG forks work."""
    if torch.cuda.is_current_stream_capturing():
        return _captured_draws
    own = torch.cuda.default_generators[torch.cuda.current_device()]
    generator = kwargs.get("generator") or own
    return iter([hash((generator.initial_seed(), generator.get_offset())) % 2**32])


def _redo(op: Any, seeds: Any, args: Any, kwargs: Any, out: Tensor) -> None:
    kwargs.pop("pin_memory", None)
    with torch.random.fork_rng([]) if seeds else contextlib.nullcontext():
        if seeds:
            torch.default_generator.manual_seed(next(seeds))
        result = cpu_forms.FORMS.get(op, op)(*args, **kwargs)
    if not op._schema.is_mutable:
        pairs = zip(out, result, strict=True) if isinstance(out, list) else [(out, result)]
        for target, value in pairs:
            if isinstance(target, torch.Tensor) and value is not None:
                target.copy_(value.reshape(target.shape))


def _sized_by_values(op: Any, given: Any, kwargs: Any) -> bool:
    if op._opname == "repeat_interleave":
        return kwargs.get("output_size") is None
    masked = op._opname == "index" and any(index.dtype is torch.bool for index in given[1:])
    return masked or op._opname in _SIZED_BY_VALUES


def _uploaded(result: Tensor) -> Tensor:
    """Return `result` on the GPU. The audit would list a call of `cuda` as a wait of its own."""
    return torch.ops.aten._to_copy.default(result, device=torch.device("cuda"))


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.is_cuda and index.dtype is torch.bool


def _without_masks(indices: Any, value: Tensor, accumulate: bool = False, *_: Any) -> Any:
    """Return the indices of a write, with each mask turned into the positions that it selects.

    CUDA does the same, and waits for their number, unless it fills one mask with a CPU scalar.
    """
    if len(_tensors(indices)) == 1 and value.numel() == 1 and value.is_cpu and not accumulate:
        return indices
    parts = [index.nonzero().unbind(1) if _is_mask(index) else [index] for index in indices]
    return list(itertools.chain(*parts))


class _Values(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass will call plain operations, even to make a view
        if op.is_view or op._opname in _NOTHING_TO_COMPUTE or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        given = _tensors([args, list(kwargs.values())])
        on_gpu = any(tensor.is_cuda for tensor in given)
        if not on_gpu and getattr(kwargs.get("device"), "type", None) != "cuda":
            return op(*args, **kwargs)
        if op.namespace != "aten":  # such as a collective: compute the operations that it calls
            with self:
                return op.redispatch(_CUDA_KERNEL, *args, **kwargs)
        if _sized_by_values(op, given, kwargs):  # the result's upload stands for the real wait
            result = op(*on_host(args), **kwargs)
            return _uploaded(result) if torch.is_tensor(result) else tuple(map(_uploaded, result))
        if op._opname in _INDEXED_WRITES:
            with self:
                args = (args[0], _without_masks(*args[1:]), *args[2:])

        seeds = _seeds(kwargs) if torch.Tag.nondeterministic_seeded in op.tags else None
        with computed_here():
            out = op(*args, **kwargs)
        if isinstance(out, bool):  # such as `equal`, which read a flag that no kernel wrote
            return op(*on_host(args), **on_host(kwargs))
        compute(_redo, op, seeds, args, kwargs, out)
        return out


@contextlib.contextmanager
def computing() -> Iterator[None]:
    library.has_values.value = True
    try:
        with _Values():
            yield
    finally:
        library.has_values.value = False


def patch_printing() -> None:
    """Compute values while a tensor is printed, when torch switches dispatch modes off."""
    text_of = torch._tensor_str._str_intern

    def text_with_values(*args: Any, **kwargs: Any) -> str:
        with _Values() if library.has_values.value else contextlib.nullcontext():
            return text_of(*args, **kwargs)

    torch._tensor_str._str_intern = text_with_values


def patch_graphs() -> None:
    """Record the computations during a graph's capture, and repeat them at each replay."""
    graph = torch.cuda.CUDAGraph
    begin, end, replay = graph.capture_begin, graph.capture_end, graph.replay

    def capture_begin(self: Any, *args: Any, **kwargs: Any) -> None:
        global _recording
        begin(self, *args, **kwargs)
        self.computations = _recording = []

    def capture_end(self: Any) -> None:
        global _recording
        _record_nccl_calls()
        _recording = None
        end(self)

    def replay_and_compute(self: Any) -> None:
        replay(self)
        if self.computations:
            with _disable_current_modes(), torch.no_grad():
                for computation in self.computations:
                    computation()

    graph.capture_begin, graph.capture_end = capture_begin, capture_end
    graph.replay = replay_and_compute
