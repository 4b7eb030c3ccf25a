"""Remembers the host's copy of a small tensor on the GPU, so that reading it needs no wait.

The tensors stay plain `torch.Tensor`s. A script calls `cuda()` and `item()` itself, so we give the
few tensors concerned methods of their own, and take those away a few microbatches later.

A copy is good only until the tensor or one of its views is changed, which torch counts in
`_version`. Torch does not count a write through `.data`, a raw pointer or a collective. Three
things guard against those: we look for them in the script's forward step, we compare each copy with
the GPU whenever it is used in the first step, and from then on we compare at the gate.
"""

import collections
import contextlib
import enum
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from megatron.hotpath.job.step import frames, lazy

_UNCOUNTED_WRITES = frozenset(
    {"data", "data_ptr", "untyped_storage", "broadcast", "all_reduce", "recv", "irecv", "scatter"}
)
_COPIERS = ("__reduce_ex__", "__deepcopy__")
_MOST_USED = 4096  # an evaluation has no gate
_MOST_WITH_METHODS = 32  # a microbatch needs at most six


class _Copy(NamedTuple):
    values: Tensor
    version: int
    address: int


class _Trust(enum.Enum):
    ON_TRIAL = enum.auto()
    TRUSTED = enum.auto()
    LOST = enum.auto()


_trust = _Trust.ON_TRIAL
_used: dict[int, tuple[Tensor, _Copy]] = {}  # since the last gate, by the tensor's id
_copies: Any = WeakIdKeyDictionary()  # by the tensor on the GPU
# Each tensor that has methods of ours, and their names. It and they refer to each other.
_with_methods: collections.deque[tuple[Tensor, tuple[str, ...]]] = collections.deque()


def script_may_write_unseen() -> bool:
    """Return whether the forward step under way names a way to write that torch does not count."""
    return frames.forward_step_mentions(_UNCOUNTED_WRITES)


def _remove_methods(tensor: Tensor, names: tuple[str, ...]) -> None:
    for name in names:
        vars(tensor).pop(name, None)


def _add_methods(tensor: Tensor, **methods: Any) -> None:
    names = (*methods, *_COPIERS)

    def copy_without_them(name: str, *args: Any) -> Any:
        _remove_methods(tensor, names)
        return getattr(tensor, name)(*args)

    vars(tensor).update(methods, **{n: functools.partial(copy_without_them, n) for n in _COPIERS})
    _with_methods.append((tensor, names))
    if len(_with_methods) > _MOST_WITH_METHODS:
        _remove_methods(*_with_methods.popleft())


def _item(tensor: Tensor) -> Any:
    values = on_host(tensor)
    return Tensor.item(tensor if values is None else values)


def _remember(tensor: Tensor, values: Tensor) -> None:
    if tensor.is_inference():  # it has no version
        return
    _copies[tensor] = _Copy(values, tensor._version, tensor.data_ptr())
    if tensor.numel() == 1:
        _add_methods(tensor, item=functools.partial(_item, tensor))


def on_host(tensor: Any) -> Tensor | None:
    """Return the values of a tensor or a view of one, or None if they are not known.

    The caller must not change the result.
    """
    global _trust
    if type(tensor) is not Tensor or _trust is _Trust.LOST:
        return None
    base = tensor if tensor._base is None else tensor._base
    copy = _copies.get(base)
    if copy is None or copy.values.dtype != tensor.dtype or not _seems_current(tensor, copy):
        return None
    if _trust is _Trust.ON_TRIAL and not torch.equal(base.cpu(), copy.values):
        _trust = _Trust.LOST
        return None
    if len(_used) >= _MOST_USED:
        del _used[next(iter(_used))]
    _used[id(base)] = base, copy
    return copy.values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _seems_current(tensor: Tensor, copy: _Copy) -> bool:
    reassigned = tensor.untyped_storage().data_ptr() != copy.address  # through its `.data`
    return copy.version == tensor._version and not reassigned


@contextlib.contextmanager
def checked_by_the_gate() -> Iterator[None]:
    """Compare the copies that this step has used with the GPU, in the block's read."""
    global _trust
    used = [pair for pair in _used.values() if _seems_current(*pair)]
    _used.clear()
    if not used:
        yield
        return
    expected = upload(torch.cat([copy.values.flatten() for _, copy in used]), remember=False)
    found = torch.cat([tensor.flatten() for tensor, _ in used])
    differs = lazy.LazyScalar((found != expected).any())
    yield
    if _trust is _Trust.ON_TRIAL:
        _trust = _Trust.LOST if differs else _Trust.TRUSTED
    elif _trust is _Trust.TRUSTED and differs:
        raise RuntimeError(
            "Stopping before the update: this step may have used stale lengths, because the script "
            "has begun to change cu_seqlens or max_seqlen through .data, a pointer or a "
            "collective. Run it with --hotpath-disable packed-lengths."
        )


def upload(values: Tensor, remember: bool = True) -> Tensor:
    """Copy a tensor to the GPU with no wait."""
    # Torch does not reuse pinned memory until the copy from it has run.
    pinned = torch.empty(values.shape, dtype=values.dtype, pin_memory=True).copy_(values)
    tensor = pinned.cuda(non_blocking=True)
    if remember:
        _remember(tensor, pinned)
    return tensor


def watch_upload(source: Any) -> None:
    """Remember the values of this CPU tensor if its `cuda` or `to` is called."""

    def move(method: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(source, *args, **kwargs)
        if result.is_cuda and result.dtype == source.dtype and not script_may_write_unseen():
            _remember(result, source.clone())
        return result

    if type(source) is Tensor and source.is_cpu and source.is_contiguous() and not vars(source):
        _add_methods(
            source, cuda=functools.partial(move, Tensor.cuda), to=functools.partial(move, Tensor.to)
        )


def clear() -> None:
    global _trust
    _trust = _Trust.ON_TRIAL
    _used.clear()
    _copies.clear()
    while _with_methods:
        _remove_methods(*_with_methods.pop())
