"""Draw the conclusions of a whole benchmark from its epochs."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import ClassVar

from megatron.hotpath.storage.cluster import Node
from megatron.hotpath.storage.dataset import Blend
from megatron.hotpath.storage.evidence import CacheVerdict, worst
from megatron.hotpath.storage.results import EpochResult
from megatron.hotpath.storage.workload import Workload

_HIGH_AMPLIFICATION = 4
_MIN_STEPS_PER_WORKER = 20
_MAX_SLEEP_RATIO = 1.1  # of the time slept to the time asked for


@dataclass(frozen=True)
class SizeCheck:
    """A dataset's size against the memory of all nodes, which could cache a small one whole."""

    FACTOR: ClassVar[int] = 5

    dataset_bytes: int
    memory_bytes: int

    @property
    def needed_bytes(self) -> int:
        return self.FACTOR * self.memory_bytes

    @property
    def large_enough(self) -> bool:
        return self.dataset_bytes >= self.needed_bytes


class Caveat(enum.Enum):
    """Something that the reader of the figures should know."""

    AMPLIFIED = enum.auto()  # read-ahead fetched far too much, and random-reads may help
    SMALL_DATASET = enum.auto()
    UNRELIABLE_COUNTER = enum.auto()
    FEW_STEPS = enum.auto()
    OVERSLEPT = enum.auto()


class NextStep(enum.Enum):
    EVICT = enum.auto()
    TRY_RANDOM_READS = enum.auto()
    GENERATE_DATASET = enum.auto()
    DONE = enum.auto()


@dataclass(frozen=True)
class Outcome:
    ENOUGH_AU_PERCENT: ClassVar[int] = 90

    blend: Blend
    workload: Workload
    nodes: Sequence[Node]
    size: SizeCheck
    epochs: Sequence[EpochResult]
    evicting: bool  # False with --no-evict

    @property
    def verdict(self) -> CacheVerdict:
        return worst(epoch.verdict for epoch in self.epochs)

    @property
    def au_percent(self) -> float:
        return fmean(epoch.au_percent for epoch in self.epochs)

    @property
    def worst_epoch(self) -> EpochResult:
        return min(self.epochs, key=lambda epoch: epoch.worst_rank_au_percent)

    @property
    def feeds_gpus(self) -> bool | None:
        """Whether every rank reached enough AU, or None if the reads were not shown to be cold."""
        if self.verdict != CacheVerdict.COLD:
            return None
        return self.worst_epoch.worst_rank_au_percent >= self.ENOUGH_AU_PERCENT

    @property
    def amplification(self) -> float:
        return max(epoch.amplification or 0 for epoch in self.epochs)

    @property
    def slept_ms(self) -> float:
        """The time really slept for each micro-batch, in the epoch where it was longest."""
        return max(epoch.compute_ms for epoch in self.epochs)

    @property
    def recommend_random_reads(self) -> bool:
        work = self.workload
        return self.amplification >= _HIGH_AMPLIFICATION and work.mmap and not work.random_reads

    @property
    def caveats(self) -> list[Caveat]:
        work = self.workload
        applies = {
            Caveat.AMPLIFIED: self.recommend_random_reads,
            Caveat.SMALL_DATASET: not self.size.large_enough,
            Caveat.UNRELIABLE_COUNTER: any(epoch.bytes_fetched is None for epoch in self.epochs),
            Caveat.FEW_STEPS: work.steps < _MIN_STEPS_PER_WORKER * work.num_workers,
            Caveat.OVERSLEPT: self.slept_ms > _MAX_SLEEP_RATIO * work.compute_ms,
        }
        return [caveat for caveat in Caveat if applies[caveat]]

    @property
    def next_step(self) -> NextStep:
        cold = self.verdict == CacheVerdict.COLD
        if not cold and not self.evicting:
            return NextStep.EVICT
        if self.recommend_random_reads:
            return NextStep.TRY_RANDOM_READS
        return NextStep.DONE if cold else NextStep.GENERATE_DATASET
