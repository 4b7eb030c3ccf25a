"""Rebuilds a thread's stack at given moments. A trace gives only times, and no parents."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from megatron.hotpath.analysis.sources.traces.intervals import Rows, Times
from megatron.hotpath.analysis.sources.traces.names import Kind, phase_of
from megatron.hotpath.analysis.sources.traces.table import NO_LINK, ROW, Trace

# The numbers of the frames' names, outermost first, and the link to the innermost operator's own
# call stack, if it has one. A plain tuple, because one is made for every call in a trace.
Stack = tuple[tuple[int, ...], int]

_MAX_FRAMES = 400  # events that overlap without nesting must not make the sweep quadratic
_CLOCK_NOISE_US = 0.01
_BATCH = 20_000  # the number of targets handled at once, which bounds the memory for their frames


class NamedStack(NamedTuple):
    frames: tuple[str, ...]
    phase: str


def stacks_of(trace: Trace, targets: Rows) -> list[Stack]:
    """Return each target's stack.

    That is the host events of its thread that cover its middle and are no shorter than it. Ends are
    not compared, because rounding and the driver's clock let a child outlast its parent.
    """
    stacks: list[Stack] = [((), NO_LINK)] * len(targets)
    shared: dict[Stack, Stack] = {}
    middle = (targets["start"] + targets["end"]) / 2
    order = np.lexsort((middle, targets["thread"]))
    new_thread = np.flatnonzero(np.diff(targets["thread"][order], prepend=-2))
    cuts = sorted({*new_thread.tolist(), *range(0, len(order), _BATCH)})
    for batch in np.split(order, cuts)[1:]:
        rows = _covering(trace, targets["thread"][batch[0]], middle[batch])
        for index, stack in zip(batch.tolist(), _sweep(rows, targets.take(batch)), strict=True):
            stacks[index] = shared.setdefault(stack, stack)
    return stacks


def _covering(trace: Trace, thread: int, moments: Times) -> Rows:
    """Return the thread's events that hold at least one of the sorted moments, ordered by start."""
    found = [np.empty(0, ROW)]
    for block, (first, last) in zip(trace.blocks, trace.block_extents, strict=True):
        if first <= moments[-1] and moments[0] <= last:
            near = (block["start"] <= moments[-1]) & (block["end"] >= moments[0])
            rows = block.compress(near & (block["thread"] == thread))
            holds = moments[np.searchsorted(moments, rows["start"])] <= rows["end"]
            found.append(rows.compress(holds & trace.are(rows, Kind.HOST)))
    rows = np.concatenate(found)
    rows["link"][trace.are(rows, Kind.RUNTIME | Kind.PROFILER_STEP)] = NO_LINK
    return rows.take(np.argsort(rows["start"], kind="stable"))


def _sweep(rows: Rows, targets: Rows) -> Iterator[Stack]:
    upcoming = enumerate(_tuples(rows))
    order, row = next(upcoming, (0, None))
    active: list[tuple[float, int, float, int, int]] = []  # longest first
    for start, end, own_name, _, _ in _tuples(targets):
        moment = (start + end) / 2
        active = [entry for entry in active if entry[2] >= moment]
        while row is not None and row[0] <= moment:
            active.append((row[0] - row[1], order, row[1], row[2], row[4]))
            order, row = next(upcoming, (0, None))
        active.sort()
        del active[:-_MAX_FRAMES]
        around = active.copy()
        while around and around[-1][0] > start - end + _CLOCK_NOISE_US:
            around.pop()
        for depth in reversed(range(len(around))):
            if around[depth][3] == own_name:
                del around[depth]
                break
        link = next((entry[4] for entry in reversed(around) if entry[4] != NO_LINK), NO_LINK)
        yield tuple([entry[3] for entry in around]), link


def _tuples(rows: Rows) -> Iterator[tuple[float, float, int, int, int]]:
    for first in range(0, len(rows), 4096):
        yield from rows[first : first + 4096].tolist()


def spell_out(trace: Trace, stack: Stack) -> NamedStack:
    """Return a stack's phase and its frames' names, from the autograd node down if it has one."""
    numbers, link = stack
    kinds = [int(trace.kinds[number]) for number in numbers]
    first = next((i for i, kind in enumerate(kinds) if kind & Kind.AUTOGRAD.value), 0)
    frames = [
        trace.names[number]
        for number, kind in zip(numbers[first:], kinds[first:], strict=True)
        if not kind & Kind.PROFILER_STEP.value
    ]
    every_kind = int(np.bitwise_or.reduce([0, *kinds]))
    if 0 <= link < len(trace.call_stacks) and not every_kind & (Kind.PYTHON | Kind.AUTOGRAD):
        frames[:0] = filter(None, reversed(trace.call_stacks[link].split(";")))
    return NamedStack(tuple(frames), phase_of(every_kind))
