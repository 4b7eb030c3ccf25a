"""Replays a pipeline: each pass begins when its stage is free and its input has arrived."""

import collections
import functools
from collections.abc import Iterator

import numpy as np

from megatron.hotpath.analysis.grids import Grid
from megatron.hotpath.formats.schedule import Schedule

# A pass is its direction (1 is backward), its place (chunk * microbatches + microbatch) and its
# stage. The tuple is also the pass's index in an array of times.
type Pass = tuple[int, int, int]


def _input_of(this: Pass, schedule: Schedule) -> Pass | None:
    """Return the pass whose output `this` needs, or None if it needs nothing from another stage."""
    backward, place, stage = this
    way = 1 if backward else -1
    if 0 <= stage + way < schedule.stages:
        return backward, place, stage + way
    if 0 <= (other := place + way * schedule.microbatches) < schedule.passes:
        return backward, other, (stage + way) % schedule.stages  # from the neighbouring chunk
    return None  # its input is a batch, or the loss that this stage computed


@functools.lru_cache(maxsize=8)
def _in_order(schedule: Schedule) -> list[tuple[Pass, Pass | None]] | None:
    """Return each pass with its input, ordered so that the input comes first.

    Return None for a schedule that would deadlock, which no job can have run.
    """
    left = [schedule.order(stage)[::-1] for stage in range(schedule.stages)]
    done: dict[Pass, Pass | None] = {}
    while any(left):
        before = len(done)
        for stage, queue in enumerate(left):
            while queue:
                this = int(queue[-1][0]), queue[-1][1], stage
                if (needed := _input_of(this, schedule)) is not None and needed not in done:
                    break
                done[this] = needed
                queue.pop()
        if len(done) == before:
            return None
    return list(done.items())


def can_run(schedule: Schedule) -> bool:
    return _in_order(schedule) is not None


def ends(schedule: Schedule, ms: Grid, hop_ms: Grid | float) -> Iterator[tuple[Pass, Grid]]:
    """Yield each pass with the time at which it ends.

    `ms` has the passes' lengths by direction, place and stage, and any further axes are replayed
    together. `hop_ms` is the length of a transfer between stages.
    """
    free = [np.zeros(ms.shape[3:], ms.dtype)] * schedule.stages
    sent: dict[Pass, Grid] = {}
    for this, needed in _in_order(schedule) or ():
        start = free[this[2]]
        if needed is not None:
            start = np.maximum(start, sent.pop(needed)) + hop_ms
        sent[this] = free[this[2]] = start + ms[this]
        yield this, sent[this]


def length(schedule: Schedule, ms: Grid, hop_ms: Grid | float) -> Grid:
    """Return the time from the start of the first pass to the end of the last."""
    if schedule.stages == 1 or not can_run(schedule):
        return busiest(ms)
    # The last pass depends on all the others.
    ((_, last),) = collections.deque(ends(schedule, ms, hop_ms), 1)
    return last


def busiest(ms: Grid) -> Grid:
    """Return the pipeline's length if no stage ever had to wait for another."""
    return np.asarray(ms.sum(axis=(0, 1)).max(axis=0))
