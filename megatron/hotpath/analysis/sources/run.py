"""A run in memory: for each figure, a grid of ranks by steps."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron.hotpath.analysis.sources.records.attempts import Attempt
from megatron.hotpath.analysis.steps import Grid, Series
from megatron.hotpath.formats.phases import OCCASIONAL
from megatron.hotpath.formats.record import Start
from megatron.hotpath.formats.schedule import Schedule


class Batch(NamedTuple):
    """The steps that have one number of microbatches."""

    schedule: Schedule
    columns: NDArray[np.intp]
    # Own ms by direction, pass, rank and column; zeros or None where the record does not tell.
    passes: Grid | None


@dataclass(frozen=True)
class Traced:
    """What traces tell beyond a record. They time every wait, but have no counters."""

    true_ms: Series  # of the collectives, without any wait for a peer, on the rank that has least
    turns_ms: Series  # for which even that rank waited for peers
    coupled: bool  # the ranks communicate. If not, none can hold another up
    unlabelled: Set[str]  # phases that stand in for work of no known phase


@dataclass(frozen=True)
class Run:
    directory: Path
    starts: Sequence[Start]  # each rank's latest, in the order of the rows
    steps: Sequence[int]
    warm_up: Sequence[int]  # recorded, but left out of the grids
    watched: Sequence[int]  # likewise: an audit or a profiler slowed them
    on_device: bool  # phases and waits are the GPU's times, not the host's
    phase_ms: Mapping[str, Grid]
    wait_ms: Mapping[str, Grid]  # the part of each phase spent waiting for other ranks
    host_ms: Mapping[str, Grid]
    counts: Mapping[str, Grid]  # zeros for one that the record does not have
    least_gap_ms: Grid  # the shortest wait for another stage before a pass
    batches: Sequence[Batch]
    attempts: Sequence[Attempt]  # all in the folder
    shown: Sequence[Attempt]  # those that the grids are of
    warnings: Sequence[str]
    traced: Traced | None = None

    @cached_property
    def ranks(self) -> list[int]:
        return [start.rank for start in self.starts]

    @cached_property
    def roles(self) -> list[tuple[int, bool]]:
        """Ranks of one role load the same amount: only a tensor group's first has a loader."""
        return [(start.stage, start.tensor_rank == 0) for start in self.starts]

    @cached_property
    def total_ms(self) -> Grid:
        return np.asarray(sum(self.phase_ms.values()))

    @cached_property
    def ordinary_ms(self) -> Grid:
        """The step without checkpoints and evaluation."""
        return np.asarray(sum(ms for name, ms in self.phase_ms.items() if name not in OCCASIONAL))

    @cached_property
    def step_ms(self) -> float:
        """The median ordinary step."""
        return float(np.nanmedian(self.ordinary_ms))

    @property
    def whole(self) -> bool:
        return len(self.starts) == self.starts[0].world_size

    @property
    def coupled(self) -> bool:
        """Whether one rank can hold another up. In a record it always can."""
        return not self.traced or self.traced.coupled

    def has_count(self, name: str) -> bool:
        return name in self.starts[0].counts

    def own_ms(self, *phases: str) -> Grid:
        """Time in those phases, or else in the ordinary step, less the waits for other ranks."""
        names = phases or [name for name in self.phase_ms if name not in OCCASIONAL]
        return np.asarray(sum(self.phase_ms[name] - self.wait_ms[name] for name in names))
