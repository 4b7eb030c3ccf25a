"""Counts the gradients' non-zero elements with a few kernels, where upstream has four for each.

Gradients lie side by side in their buffer, so neighbours can be counted as one tensor. Upstream's
function still chooses the gradients. Its `count_nonzero` gives 0 for each, so it adds up their
sizes, and we take our count off that sum just before the ranks add theirs.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from megatron.hotpath.base.wrapping import shadowed
from megatron.hotpath.job.step import frames


def joined(tensors: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Yield views of the same elements, in which neighbours in memory are joined.

    No view is longer than the longest tensor, since a count needs scratch memory in proportion.
    """
    longest = max(map(torch.Tensor.numel, tensors), default=0)
    first, length, ends_at = None, 0, None
    for tensor in sorted(tensors, key=torch.Tensor.data_ptr):
        memory, size = (tensor.untyped_storage().data_ptr(), tensor.dtype), tensor.numel()
        if (memory, tensor.storage_offset()) != ends_at or length + size > longest:
            if first is not None:
                yield first.as_strided((length,), (1,))
            first, length = tensor, 0
        length += size
        ends_at = memory, tensor.storage_offset() + size
    if first is not None:
        yield first.as_strided((length,), (1,))


@contextlib.contextmanager
def counting_together(counter: str) -> Iterator[None]:
    """Put off the counts that the function `counter` makes, until its first all-reduce."""
    count_nonzero, all_reduce = torch.count_nonzero, torch.distributed.all_reduce
    uncounted: list[torch.Tensor] = []

    def later(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        usual = type(tensor) is torch.Tensor and tensor.is_contiguous() and not (args or kwargs)
        if not (usual and frames.direct_caller() == counter):
            return count_nonzero(tensor, *args, **kwargs)
        uncounted.append(tensor)
        return 0

    def after_counting(zeros: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if uncounted and frames.direct_caller() == counter:
            # Longest first, so that the others reuse its scratch memory.
            views = sorted(joined(uncounted), key=torch.Tensor.numel, reverse=True)
            zeros -= torch.stack([count_nonzero(view) for view in views]).sum()
            uncounted.clear()
        return all_reduce(zeros, *args, **kwargs)

    with (
        shadowed(torch, "count_nonzero", later),
        shadowed(torch.distributed, "all_reduce", after_counting),
    ):
        yield
