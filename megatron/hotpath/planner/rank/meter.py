"""Measures the allocator's peak in each phase of a job, and what that peak is made of."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from megatron.hotpath.planner.messages import Parts, Peak

_WITH_ACTIVATIONS = ("step", "evaluation")


def _storages(item: Any) -> Iterator[torch.UntypedStorage]:
    """Yield the GPU storages of a tensor. An fp8 tensor or a DTensor only wraps other tensors."""
    if not isinstance(item, Tensor) or not item.is_cuda:
        return
    if type(item).__torch_dispatch__ is Tensor.__torch_dispatch__:
        yield item.untyped_storage()
        return
    attributes = vars(item) | {"_local_tensor": getattr(item, "_local_tensor", None)}
    for name, inner in attributes.items():
        if name.startswith("_") and type(inner) in (Tensor, torch.nn.Parameter):
            yield from _storages(inner)


def _new_bytes(items: Iterable[Any], seen: set[int]) -> int:
    sizes = {storage.data_ptr(): storage.nbytes() for item in items for storage in _storages(item)}
    new = sizes.keys() - seen
    seen |= new
    return sum(sizes[address] for address in new)


def _torch_optimizers(optimizer: Any) -> Iterator[Any]:
    if hasattr(optimizer, "chained_optimizers"):
        for each in optimizer.chained_optimizers:
            yield from _torch_optimizers(each)
    elif inner := getattr(optimizer, "optimizer", None):
        yield inner


class Meter:
    def __init__(self) -> None:
        self.model: list[Any] = []
        self.optimizer: Any = None
        self.phase = "start-up"
        self.peaks: dict[str, Peak] = {}
        self.reserved = 0
        self._held_before = 0

    def begin(self, phase: str) -> None:
        """End the phase under way, and begin this one."""
        allocated = torch.cuda.max_memory_allocated()
        if self.phase not in self.peaks or allocated > self.peaks[self.phase].allocated:
            self.peaks[self.phase] = Peak(self.phase, allocated, self._parts(allocated))
        self.reserved = max(self.reserved, torch.cuda.max_memory_reserved())
        torch.cuda.reset_peak_memory_stats()
        self.phase, self._held_before = phase, torch.cuda.memory_allocated()

    def _lasting(self) -> list[int]:
        """Return the bytes of the parameters, the gradients and the optimizer's tensors."""
        parameters = [each for chunk in self.model for each in chunk.parameters()]
        optimizers = list(_torch_optimizers(self.optimizer))
        main = [p for each in optimizers for group in each.param_groups for p in group["params"]]
        state = [t for each in optimizers for one in each.state.values() for t in one.values()]
        gradients = [vars(each).get("main_grad") for each in parameters]
        gradients += [each.grad for each in (*parameters, *main) if each.is_leaf]
        seen: set[int] = set()
        return [_new_bytes(items, seen) for items in (parameters, gradients, main + state)]

    def _parts(self, peak: int) -> Parts:
        passing = peak - self._held_before if self.phase in _WITH_ACTIVATIONS else 0
        sizes, left = [], peak
        for size in (*self._lasting(), passing):  # some may have been made after the peak
            sizes.append(min(size, left))
            left -= sizes[-1]
        parameters, gradients, optimizer, activations = sizes
        return Parts(parameters, gradients, optimizer, activations, other=left)
