"""A run in memory, from a step record or from traces: a grid of ranks by steps for each figure.

Of a long record, the grids hold a sample in which slow steps are overrepresented. So take a mean
over steps with `Run.per_step`, and look for patterns in time in `Run.in_each_step`.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from megatron.hotpath.analysis.grids import Grid, Mask, Series, quantile
from megatron.hotpath.analysis.sources.records.attempts import Attempt
from megatron.hotpath.analysis.sources.records.sampling import Sample
from megatron.hotpath.formats.phases import OCCASIONAL
from megatron.hotpath.formats.record import Start
from megatron.hotpath.formats.schedule import Schedule


class Batch(NamedTuple):
    """The steps that have the same number of microbatches."""

    schedule: Schedule
    columns: NDArray[np.intp]
    # Own time in ms, by direction, pass, rank and column. It is 0 for a rank or step whose passes
    # were not recorded, and None if no pass was.
    passes: Grid | None


@dataclass(frozen=True)
class Traced:
    """What traces add to a record's figures. They time every wait, but have no counters."""

    true_ms: Series  # the collectives' length without waits for peers, on the rank with the least
    turns_ms: Series  # the least that any rank waited for peers, as when they take turns being late
    coupled: bool  # whether the ranks communicate. If not, no rank can delay another
    unlabelled: Set[str]  # phases that were filled with work whose phase the trace does not show


@dataclass(frozen=True)
class HostTrace:
    """What traces add to a run whose phases are the host's, as the profiler drew them."""

    elapsed_ms: Grid  # each step until its last kernel ends, which may be longer than its phases
    # The phases that a trace shows depend on whether it has our labels or Python stacks.
    plain_phase_ms: Mapping[str, Grid]  # the phases that it would show with neither
    has_labels: bool
    has_stacks: bool
    calls_per_step: Mapping[str, float]  # `file_calls` and `host_waits`, if the traces show them


@dataclass(frozen=True, kw_only=True)
class Run:
    directory: Path
    starts: Sequence[Start]  # each rank's latest start line, in the order of the grids' rows
    steps: Sequence[int]  # the step number of each column
    sample: Sample | None = None  # set if a column stands in for other steps too
    warm_up: Sequence[int]  # steps that were recorded, but are left out of the grids
    watched: Sequence[int] = ()  # steps left out because an audit or a profiler slowed them
    on_device: bool  # whether phases and waits are the GPU's times, and not the host's
    phase_ms: Mapping[str, Grid]
    wait_ms: Mapping[str, Grid]  # the part of each phase spent waiting for other ranks
    host_ms: Mapping[str, Grid]
    counts: Mapping[str, Grid]  # a count that the record lacks is all zeros
    least_gap_ms: Grid  # the shortest wait for another stage before a pass
    # In a loop on Core, the waits that were moved from the step to each phase between updates.
    early_ms: Mapping[str, Grid] = field(default_factory=dict)
    batches: Sequence[Batch] = ()
    attempts: Sequence[Attempt] = ()  # all attempts in the folder
    shown: Sequence[Attempt] = ()  # the attempts whose steps are in the grids
    warnings: Sequence[str] = ()
    # The memory that ran out or will, "gpu" or "host", so that no advice asks for more of it.
    short_of: Set[str] = frozenset()
    traced: Traced | None = None  # set by `as_run`
    host_trace: HostTrace | None = None  # set by `host_run`, whose runs have no waits or counts

    @cached_property
    def ranks(self) -> list[int]:
        return [start.rank for start in self.starts]

    @cached_property
    def all_steps(self) -> Sequence[int]:
        """The steps that were judged, with those that a column stands in for."""
        return self.sample.steps.tolist() if self.sample else self.steps

    @cached_property
    def columns(self) -> NDArray[np.intp]:
        """The column of each of `all_steps`."""
        return (
            np.searchsorted(self.steps, self.sample.stand_ins)
            if self.sample
            else np.arange(len(self.steps))
        )

    @cached_property
    def weights(self) -> Series:
        """The number of steps for which each column stands."""
        return np.bincount(self.columns, minlength=len(self.steps)).astype(np.float64)

    def steps_of(self, batch: Batch) -> Mask:
        """Mark those of `all_steps` that have this batch size."""
        return np.isin(self.columns, batch.columns)

    def in_each_step[T: np.ndarray](self, series: T) -> T:
        """Return a figure for each of `all_steps`, given one for each column."""
        return cast(T, series[self.columns])

    def per_step(self, figures: np.ndarray) -> float:
        """Return the mean of a series or a grid over all steps and ranks. NaN is left out."""
        return float(self.total(figures).sum() / (self.total(~np.isnan(figures)).sum() or 1))

    def per_step_by_rank(self, grid: Grid) -> Series:
        """Return each rank's mean over all steps, or 0 if it has no figure."""
        return self.total(grid) / np.maximum(1, self.total(~np.isnan(grid)))

    def total(self, figures: np.ndarray) -> Series:
        """Return the sum over all steps, for each rank if `figures` is a grid."""
        return np.asarray(np.nansum(figures * self.weights, axis=-1))

    @cached_property
    def roles(self) -> list[tuple[int, bool]]:
        """Each rank's stage, and whether it is the first of its tensor group.

        Ranks with the same role load the same amount of data, since only that first rank has a
        loader.
        """
        return [(start.stage, start.tensor_rank == 0) for start in self.starts]

    @cached_property
    def total_ms(self) -> Grid:
        """The whole step, with checkpoints, evaluation and the time between updates."""
        if self.host_trace:
            return self.host_trace.elapsed_ms
        return np.asarray(sum(self.phase_ms.values()))

    @cached_property
    def ordinary_ms(self) -> Grid:
        """The step without checkpoints, evaluation and the time between updates."""
        return np.asarray(sum(ms for name, ms in self.phase_ms.items() if name not in OCCASIONAL))

    @cached_property
    def step_ms(self) -> float:
        """The median ordinary step."""
        return self.step_quantile_ms(0.5)

    def step_quantile_ms(self, share: float) -> float:
        ms = self.ordinary_ms
        if self.sample:
            ms = self.in_each_step(quantile(ms, 0.5, axis=0))
        return float(np.nanquantile(ms, share))

    @property
    def has_all_ranks(self) -> bool:
        """Whether every rank of the job is here."""
        return len(self.starts) == self.starts[0].world_size

    @property
    def coupled(self) -> bool:
        """Whether one rank can delay another, which in a record is always so."""
        return not self.traced or self.traced.coupled

    def has_count(self, name: str) -> bool:
        return name in self.starts[0].counts

    def own_ms(self, *phases: str) -> Grid:
        """Return the time in `phases`, or in the ordinary step, less the waits for other ranks."""
        names = phases or [name for name in self.phase_ms if name not in OCCASIONAL]
        return np.asarray(sum(self.phase_ms[name] - self.wait_ms[name] for name in names))
