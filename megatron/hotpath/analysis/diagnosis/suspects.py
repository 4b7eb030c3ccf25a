"""A cause before the replay has priced it, and the words for its ranks and steps."""

from dataclasses import dataclass

import numpy as np

from megatron.hotpath.analysis.findings import Cause
from megatron.hotpath.analysis.model.work import Cure
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.analysis.steps import Mask, Series
from megatron.hotpath.base.text import name_numbers


@dataclass(frozen=True)
class Suspect:
    cause: Cause
    ranks: list[int]
    evidence: str
    advice: str
    # A change to some ranks' work; or else what every step would gain, if all ranks share it.
    cure: Cure | Series
    sure: bool = False  # a finding even if no cost can be seen


def ranks_of(run: Run, rows: Mask) -> list[int]:
    return [run.ranks[row] for row in np.flatnonzero(rows)]


def who(run: Run, row: int) -> str:
    start = run.starts[row]
    return f"Rank {start.rank}" + (f" ({start.hostname})" if start.hostname else "")


def when(run: Run, columns: Mask) -> str:
    """`in every step`, or `in 3 of 40 steps (steps 10, 20, 30)`."""
    if columns.all():
        return "in every step" if len(columns) > 1 else "in the one step that was judged"
    steps = name_numbers("step", np.asarray(run.steps)[columns], limit=4)
    return f"in {columns.sum()} of {len(columns)} steps ({steps})"


def phase_name(run: Run, phase: str) -> str:
    if run.traced and phase in run.traced.unlabelled:
        return "work that the trace does not label"
    return "`other`, the loop's code between the phases" if phase == "other" else phase
