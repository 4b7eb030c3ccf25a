"""A possible cause of lost time before its cost is measured, and the wording of its evidence."""

from dataclasses import dataclass

import numpy as np

from megatron.hotpath.analysis.findings import Cause
from megatron.hotpath.analysis.grids import Mask, Series
from megatron.hotpath.analysis.model.work import Fix
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.base.text import name_numbers


@dataclass(frozen=True)
class Candidate:
    cause: Cause
    ranks: list[int]
    evidence: str
    advice: str
    # What removing the cause would do: a change to some ranks' work, or, for a cause that all ranks
    # share, the milliseconds that each step would gain.
    fix: Fix | Series
    certain: bool = False  # report it even if it has no measurable cost
    patch: str | None = None  # the name of the patch that removes it


def ranks_of(run: Run, rows: Mask) -> list[int]:
    return [run.ranks[row] for row in np.flatnonzero(rows)]


def name_rank(run: Run, row: int) -> str:
    """Return a row's rank and machine, such as `Rank 3 (node-1)`."""
    start = run.starts[row]
    return f"Rank {start.rank}" + (f" ({start.hostname})" if start.hostname else "")


def name_steps(run: Run, columns: Mask) -> str:
    """Return a phrase such as `in every step`, or `in 3 of 40 steps (steps 10, 20, 30)`."""
    if columns.all():
        return "in every step" if len(columns) > 1 else "in the one step that was judged"
    steps = name_numbers("step", np.asarray(run.steps)[columns], limit=4)
    if run.sample:
        return (
            f"in about {run.total(columns):,.0f} of {len(run.all_steps):,} steps (such as {steps})"
        )
    return f"in {columns.sum()} of {len(columns)} steps ({steps})"


def name_phase(run: Run, phase: str) -> str:
    """Return a phase's name for a message, explained where the name alone would mislead."""
    if run.traced and phase in run.traced.unlabelled:
        return "work that the trace does not label"
    return "`other`, the loop's code between the phases" if phase == "other" else phase
