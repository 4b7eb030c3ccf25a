"""Fetches from storage only the tokens that a sample needs.

Megatron reads shuffled documents of a few KiB through a memory map. At each page fault the kernel
reads ahead around it, up to megabytes, and on a dataset larger than memory the rest is evicted
unused. MADV_RANDOM stops that, but alone it leaves one round trip to storage per page, so each
read also announces its own range with MADV_WILLNEED.

Both are advice to the kernel: the batches are the same. It is opt-in because read-ahead is what
quickly warms a dataset that does fit in memory. `hotpath storage` measures both ways.
"""

import mmap
from collections.abc import Callable
from typing import Any

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Patch, Swap

_READER = "megatron.core.datasets.indexed_dataset:_MMapBinReader"


def _no_read_ahead(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        # Forked loader workers inherit the advice, and spawned ones come through here again.
        self._bin_buffer_mmap.base.madvise(mmap.MADV_RANDOM)

    return __init__


def _announce_range(original: Function) -> Function:
    def read(self: Any, dtype: Any, count: int, offset: int) -> Any:
        tokens = original(self, dtype, count, offset)  # a view: nothing is fetched yet
        if tokens.nbytes:
            start, into_page = int(offset), int(offset) % mmap.PAGESIZE
            self._bin_buffer_mmap.base.madvise(
                mmap.MADV_WILLNEED, start - into_page, into_page + tokens.nbytes
            )
        return tokens

    return read


PATCH = Patch(
    name="random-reads",
    reason="Read-ahead around each shuffled sample fetches many times the bytes that it needs.",
    swaps=(
        Swap(f"{_READER}.__init__", _no_read_ahead, parameters=("bin_path",)),
        Swap(f"{_READER}.read", _announce_range, parameters=("dtype", "count", "offset")),
    ),
    opt_in=True,
)
