"""A whole benchmark's result, and its dataset's size against the nodes' memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from megatron.hotpath.storage.cluster import Node
from megatron.hotpath.storage.dataset import Blend
from megatron.hotpath.storage.results import EpochResult
from megatron.hotpath.storage.sizes import format_size
from megatron.hotpath.storage.verdict import Verdict, worst
from megatron.hotpath.storage.workload import Workload

MEMORY_FACTOR = 5
_AMPLIFIED = 4


@dataclass(frozen=True)
class Outcome:
    blend: Blend
    workload: Workload
    nodes: Sequence[Node]
    memory_bytes: int
    epochs: Sequence[EpochResult]

    @property
    def verdict(self) -> Verdict:
        return worst(epoch.verdict for epoch in self.epochs)

    @property
    def au_percent(self) -> float:
        return fmean(epoch.au_percent for epoch in self.epochs)

    @property
    def worst_epoch(self) -> EpochResult:
        return min(self.epochs, key=lambda epoch: epoch.worst_rank_au_percent)

    @property
    def amplification(self) -> float:
        return max(epoch.amplification or 0 for epoch in self.epochs)

    @property
    def wants_random_reads(self) -> bool:
        work = self.workload
        return self.amplification >= _AMPLIFIED and work.mmap and not work.random_reads


def against_memory(size: int, memory: int) -> str:
    ratio = f"{100 * size // memory / 100:,.2f}" if 100 * size >= memory else "under 0.01"
    return (
        f"the dataset ({format_size(size)}) is {ratio} times the memory of all nodes "
        f"({format_size(memory)})"
    )


def needed_size(memory: int) -> str:
    """Rounded up, and fit for --generate."""
    return f"{math.ceil(MEMORY_FACTOR * memory / 1e9)}GB"
