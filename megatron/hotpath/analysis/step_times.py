"""Step times by rank and phase: what `hotpath compare` needs of a run record or of traces."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

import numpy as np

from megatron.hotpath.analysis.steps import Grid
from megatron.hotpath.formats.record import Setting

# By their names in JSON. Those that are not of the whole job are per rank and step.
FIGURES = {
    "tokens_per_second": "Tokens a second",
    "tflops_per_gpu": "TFLOP/s on each rank",
    "tokens_per_step": "Tokens in a step",
    "microbatches": "Microbatches",
    "wait_ms": "Waiting for other ranks, ms",
    "read_calls": "Reads",
    "write_calls": "Writes",
    "file_calls": "File calls",
    "host_waits": "Host waits",
}


@dataclass(frozen=True)
class StepTimes:
    ranks: Sequence[int]
    steps: Sequence[int]  # ascending
    total_ms: Grid
    phase_ms: Mapping[str, Grid]  # by the names in formats/phases.py
    warnings: Sequence[str] = field(default_factory=list)
    clock: str = "host"  # of the phases; or "device"
    figures: Mapping[str, float] = field(default_factory=dict)  # those of FIGURES that are known
    setup: Mapping[str, Mapping[str, Setting]] = field(default_factory=dict)  # by kind and name
    # A trace's phases depend on what it holds: our `labels`, `stacks`, or neither, which is plain.
    drawn_from: Set[str] = frozenset()
    plain_phase_ms: Mapping[str, Grid] | None = None  # None for a record

    @classmethod
    def from_rows(
        cls,
        rows: Mapping[tuple[int, int], tuple[float, Mapping[str, float]]],
        warnings: Sequence[str] = (),
    ) -> "StepTimes":
        """Build from `{(rank, step): (total_ms, {phase: ms})}`. A phase left out counts as 0."""
        row = {rank: i for i, rank in enumerate(sorted({rank for rank, _ in rows}))}
        column = {step: i for i, step in enumerate(sorted({step for _, step in rows}))}
        total = np.full((len(row), len(column)), np.nan)
        phases = {name: total.copy() for _, spent in rows.values() for name in spent}
        for (rank, step), (total_ms, spent) in rows.items():
            cell = row[rank], column[step]
            total[cell] = total_ms
            for name, grid in phases.items():
                grid[cell] = spent.get(name, 0.0)
        return cls(list(row), list(column), total, phases, list(warnings))
