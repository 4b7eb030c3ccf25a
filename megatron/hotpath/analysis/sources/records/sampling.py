"""Chooses the steps to read of a record that is too long to hold in memory.

Ranks wait for each other, so one rank's step times show every step in which any rank lost time.
Steps that are near each other, of one kind and about equally long form a group. One step of each
group is read on all ranks, and stands in for the others. A save, a stall or any other unusual step
shares a group only with its like, so none is missed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megatron.hotpath.analysis.grids import Numbers, Series
from megatron.hotpath.analysis.sources.records.course import Course

_PERIODS = 16  # no group spans two of these equal parts of the run
_LAST_STEPS = 30  # these are all read, since they show how the job ended
_UNUSUAL = 0.03  # a step is unusual if it is longer than its like by this share
_MAGNITUDES = 6  # unusual steps are told apart by powers of four, up to this many
# The share of the groups that goes to unusual steps, by the time that they lose. It is small, so
# that the median of the steps that are read is still a usual step.
_FOR_LOST_TIME = 0.2


class Sample(NamedTuple):
    steps: Numbers  # every step, in order
    stand_ins: Numbers  # for each step, the step that is read in its place

    def among(self, steps: Numbers) -> "Sample":
        """Return the sample of `steps` alone, without those whose stand-in is not among them."""
        kept = np.isin(self.steps, steps) & np.isin(self.stand_ins, steps)
        return Sample(self.steps[kept], self.stand_ins[kept])


def choose(course: Course, wanted: int) -> Sample:
    """Return a sample in which about `wanted` steps are read, of a course that has more."""
    count = len(course.steps)
    index = np.arange(count)
    kinds = _classes(
        [
            index * _PERIODS // count,
            (index - count + _LAST_STEPS).clip(-1),
            course.microbatches,
            course.warming_up,
            course.watched,
            course.skipped_updates > 0,
            course.compiles > 0,
        ]
    )
    usual = np.empty(count)
    for members in _members(kinds):
        usual[members] = max(float(np.quantile(course.ordinary_ms[members], 0.25)), 1e-3)
    # A rank that loses time after the gate delays the others only in their next step.
    excess = course.ordinary_ms / usual - 1
    following = np.append(excess[1:], 0)
    between = (course.outside_ms + course.offload_ms + course.other_models_ms) / usual
    occasional = (course.checkpoint_ms + course.evaluation_ms) / usual + between
    strata = _classes(
        [
            kinds,
            _magnitude(excess),
            following >= 0.5,
            _magnitude(course.checkpoint_ms / usual),
            course.evaluation_ms > 0,
            _magnitude(between),
        ]
    )
    lost = np.where(excess >= _UNUSUAL, excess, 0) + following * (following >= 0.5) + occasional
    shares = (1 - _FOR_LOST_TIME) / count + _FOR_LOST_TIME * lost / max(lost.sum(), 1e-9)
    lengths, stand_ins = usual * (1 + excess + occasional), np.empty_like(course.steps)
    for members in _members(strata):
        members = members[np.argsort(lengths[members], kind="stable")]
        filled = np.minimum(1, wanted * shares[members]).cumsum()
        for group in np.split(members, np.flatnonzero(np.diff(np.ceil(filled))) + 1):
            typical = group[abs(lengths[group] - lengths[group].mean()).argmin()]
            stand_ins[group] = course.steps[typical]
    return Sample(course.steps, stand_ins)


def _magnitude(shares: Series) -> Numbers:
    return np.digitize(shares, _UNUSUAL * 4.0 ** np.arange(_MAGNITUDES))


def _classes(columns: Sequence[np.ndarray]) -> Numbers:
    """Number the steps so that two have the same number if they agree in every column."""
    numbers = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        values, codes = np.unique(column, return_inverse=True)
        numbers = np.unique(numbers * len(values) + codes, return_inverse=True)[1]
    return numbers


def _members(classes: Numbers) -> list[Numbers]:
    """Return the indices of the steps in each class."""
    return np.split(np.argsort(classes, kind="stable"), np.bincount(classes).cumsum()[:-1])
