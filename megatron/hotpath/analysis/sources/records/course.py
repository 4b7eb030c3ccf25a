"""The course of a run on one rank: a few figures for every step, however many steps there are."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megatron.hotpath.analysis.grids import Mask, Numbers, Series
from megatron.hotpath.analysis.sources.records.rank_file import BRIEF_COUNTS, RankAttempt
from megatron.hotpath.formats.phases import OCCASIONAL


class Course(NamedTuple):
    steps: Numbers
    warming_up: Mask
    watched: Mask  # an audit or a profiler slowed this step or the one before
    ordinary_ms: Series
    checkpoint_ms: Series
    evaluation_ms: Series
    outside_ms: Series
    offload_ms: Series
    other_models_ms: Series
    microbatches: Series
    skipped_updates: Series
    compiles: Series


def of(part: RankAttempt) -> Course:
    """Return the course of an attempt that was read in brief."""
    steps = np.array(part.steps, np.int64)
    rows = np.frombuffer(part.rows, np.float32).reshape(-1, 1 + len(OCCASIONAL) + len(BRIEF_COUNTS))
    times, counts = np.split(rows.T, [1 + len(OCCASIONAL)])
    watched = np.isin(steps, [step + n for step in part.watched for n in (0, 1)])
    warming_up = np.isin(steps, part.warm_up)
    return Course(steps, warming_up, watched, *times / 1000, *counts)


def joined(parts: Sequence[RankAttempt]) -> Course:
    """Return one course for attempts that resume each other, with each step's last run."""
    whole = Course(*map(np.concatenate, zip(*map(of, parts), strict=True)))
    last = len(whole.steps) - 1 - np.unique(whole.steps[::-1], return_index=True)[1]
    # An attempt that resumed from a checkpoint has dropped the steps that it has not yet run again.
    last = last[whole.steps[last] <= parts[-1].last_step]
    return Course._make(column[last] for column in whole)
