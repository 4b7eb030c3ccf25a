"""What a thread was inside at given moments. A trace gives no parents, only times."""

from collections.abc import Iterator

import numpy as np

from megatron.hotpath.analysis.traces.intervals import Rows
from megatron.hotpath.analysis.traces.names import Kind, phase_of
from megatron.hotpath.analysis.traces.table import NO_LINK, Trace

# Name numbers, outermost first, and the innermost operator's own call stack if it carries one.
Stack = tuple[tuple[int, ...], int]

_MAX_FRAMES = 400  # events that overlap without nesting must not make the sweep quadratic
_CLOCK_NOISE_US = 0.01


def stacks_of(trace: Trace, targets: Rows) -> list[Stack]:
    """For each target, the host events of its thread that cover its middle and are no shorter.

    Ends are not compared: rounding, and the driver's clock, let a child stick out of its parent.
    """
    stacks: list[Stack] = [((), NO_LINK)] * len(targets)
    if not len(targets):
        return stacks
    middle = (targets["start"] + targets["end"]) / 2
    by_thread = np.lexsort((middle, targets["thread"]))
    threads, firsts = np.unique(targets["thread"][by_thread], return_index=True)
    asked = dict(zip(threads.tolist(), np.split(by_thread, firsts[1:]), strict=True))
    moments = {thread: middle[indices] for thread, indices in asked.items()}

    covering: dict[int, list[Rows]] = {thread: [] for thread in asked}
    for block in trace.scan(Kind.HOST):
        for thread in asked.keys() & set(np.unique(block["thread"]).tolist()):
            rows = block.compress(block["thread"] == thread)
            first = np.searchsorted(moments[thread], rows["start"], side="left")
            past = np.searchsorted(moments[thread], rows["end"], side="right")
            covering[thread].append(rows.compress(past > first))

    shared: dict[Stack, Stack] = {}
    for thread, indices in asked.items():
        rows = np.concatenate([targets[:0], *covering.pop(thread)])
        rows = rows.take(np.argsort(rows["start"], kind="stable"))
        rows["link"][trace.are(rows, Kind.RUNTIME | Kind.PROFILER_STEP)] = NO_LINK
        for index, stack in zip(indices, _sweep(rows, targets.take(indices)), strict=True):
            stacks[index] = shared.setdefault(stack, stack)
    return stacks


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


def spell_out(trace: Trace, stack: Stack) -> tuple[tuple[str, ...], str]:
    """The stack's frames, from the autograd node down if it has one, and its phase."""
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
    return tuple(frames), phase_of(every_kind)
