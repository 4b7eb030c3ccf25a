"""Finds a trace's steps, their phases, and the threads that the steps wait for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron.hotpath.analysis.sources.traces.intervals import Intervals, Rows, Times
from megatron.hotpath.analysis.sources.traces.names import PHASES, Kind
from megatron.hotpath.analysis.sources.traces.table import Trace
from megatron.hotpath.formats import phases

NO_STEP = -1
# A step is empty if it has under these shares of the median step's work and length. The second is
# lax, since a rank can lose its core for milliseconds.
_EMPTY, _SHORT = 0.05, 0.5


@dataclass(frozen=True)
class Timeline:
    numbers: list[int]
    start: Times
    end: Times
    marked: bool  # False if the trace has no step markers, and so is all one step
    threads: list[int]  # the training thread and autograd's

    def step_at(self, times: Times) -> NDArray[np.intp]:
        """Return the index of the step that holds each time, or NO_STEP."""
        index = np.searchsorted(self.start, times, side="right") - 1
        return np.where((index >= 0) & (times <= self.end[index]), index, NO_STEP)

    def in_foreground(self, rows: Rows) -> NDArray[np.bool_]:
        return np.isin(rows["thread"], self.threads)

    def in_steps(self, rows: Rows) -> NDArray[np.bool_]:
        return self.step_at(rows["start"]) != NO_STEP

    def by_step(self, rows: Rows, begun: Times) -> list[Rows]:
        """Split `rows` by the step that holds each row's time in `begun`."""
        steps = self.step_at(begun)
        order = np.argsort(steps, kind="stable")
        firsts = np.searchsorted(steps[order], np.arange(len(self.numbers)))
        return np.split(rows.take(order), firsts)[1:]


class StepBounds(NamedTuple):
    start: Times
    end: Times


def find_timeline(trace: Trace) -> Timeline:
    threads = _foreground_threads(trace)
    marks = trace.select(Kind.PROFILER_STEP)
    numbers = [int(re.split("[#_]", trace.names[name])[-1]) for name in marks["name"]]
    start, end = marks["start"], marks["end"]
    # A label and a Python frame can both mark one `train_step`; the union makes them one.
    calls = Intervals.of(trace.select(Kind.TRAIN_STEP))
    iterations = trace.select(Kind.ITERATION)
    if len(iterations) > len(marks):
        start, end = iterations["start"], iterations["end"]
        numbers = [trace.steps_before + n + 1 for n in range(len(start))]
    elif len(calls.start) > len(marks):
        # Extend each call to the start of the next, so that logging and checkpoints are in a step.
        closing = Intervals.of(trace.select(Kind.LOGGING | Kind.CHECKPOINT)).end
        last = max([calls.end[-1], *closing[-1:]])
        start, end = calls.start, np.append(calls.start[1:], last)
        numbers = [trace.steps_before + n + 1 for n in range(len(start))]
    elif not numbers:
        first, last = trace.extent
        return Timeline([0], np.array([first]), np.array([last]), False, threads)
    # The profiler opens one more step just before it stops, and stock Megatron's step 0 is empty.
    if len(numbers) > 1 and _is_empty(trace, start, end, -1):
        numbers, start, end = numbers[:-1], start[:-1], end[:-1]
    if len(numbers) > 1 and _is_empty(trace, start, end, 0):
        numbers, start, end = numbers[1:], start[1:], end[1:]
    return Timeline(numbers, start, end, True, threads)


def _is_empty(trace: Trace, start: Times, end: Times, step: int) -> bool:
    """Return whether a step is both short and almost without operators or launches.

    Length alone cannot tell: a step also looks short beside a checkpoint, or ahead of the GPU.
    """
    length = end - start
    if length[step] >= _SHORT * np.median(np.delete(length, step)):
        return False
    work = np.zeros(len(start), np.intp)
    for block in trace.scan(Kind.LAUNCH | Kind.TENSOR_OP):
        begun = np.sort(block["start"])
        work += np.searchsorted(begun, end) - np.searchsorted(begun, start)
    return bool(work[step] <= _EMPTY * np.median(np.delete(work, step)))


def foreground_time(
    trace: Trace, timeline: Timeline, kind: Kind, without: Kind | None = None
) -> Intervals:
    """Return the time that the training and autograd threads spent in events of `kind`."""
    blocks = (block.compress(timeline.in_foreground(block)) for block in trace.scan(kind))
    if without:
        blocks = (block.compress(~trace.are(block, without)) for block in blocks)
    return Intervals.merge([Intervals.of(block) for block in blocks])


def phase_spans(
    trace: Trace, timeline: Timeline, without: Kind | None = None
) -> dict[str, Intervals]:
    """Return the time in each phase that the trace shows, ignoring events of kind `without`.

    Where phases overlap, `split` counts the one that comes first in the result.
    """
    shown = trace.kinds[trace.kinds & (without or 0) == 0]
    return {
        phase: foreground_time(trace, timeline, kind, without)
        for phase, kind in PHASES.items()
        if (shown & kind.value).any()
    }


def split(spans: Mapping[str, Intervals], start: Times, end: Times) -> list[dict[str, float]]:
    """Return each step's time in each span that no earlier span covers, and the rest as `other`."""
    covered, claimed, columns = Intervals.merge([]), np.zeros(len(start)), {}
    for name, span in spans.items():
        covered = Intervals.merge([covered, span])
        so_far = covered.within(start, end)
        columns[name], claimed = so_far - claimed, so_far
    columns["other"] = end - start - claimed
    in_step_order = [*(p for p in phases.PHASES if p in columns), *columns]
    return [{p: max(0.0, float(columns[p][i])) for p in in_step_order} for i in range(len(start))]


def elapsed(timeline: Timeline, launched: Sequence[Rows]) -> StepBounds:
    """Return each step's bounds, from the end of the step before until both host and GPU are done.

    A host that never waits runs ahead, and its markers then say nothing of the job's speed.
    """
    device_end = [events["end"].max(initial=-np.inf) for events in launched]
    end = np.maximum.accumulate(np.maximum(timeline.end, device_end))
    start = np.maximum(timeline.start, np.append(-np.inf, end[:-1]))
    if len(launched[0]):  # the GPU may have begun with work from before the trace
        span = device_end[0] - launched[0]["start"].min()
        start[0] = end[0] - max(timeline.end[0] - timeline.start[0], span)
    return StepBounds(start, end)


def _foreground_threads(trace: Trace) -> list[int]:
    def events_by_thread(kind: Kind) -> NDArray[np.intp]:
        counts = np.zeros(len(trace.threads), np.intp)
        for block in trace.scan(kind):
            counts += np.bincount(block["thread"], minlength=len(counts))
        return counts

    main = events_by_thread(Kind.PROFILER_STEP | Kind.ITERATION | Kind.TRAIN_STEP) > 0
    if not main.any():
        # Linux gives the main thread the process's id. 0 stands for a thread that is not known.
        counts = events_by_thread(Kind.HOST)
        main = np.array([pid == tid != "0" for pid, tid in trace.threads]) & (counts > 0)
        if not main.any() and counts.any():
            operators = events_by_thread(Kind.OPERATOR | Kind.RUNTIME)
            main[(operators if operators.any() else counts).argmax()] = True
    autograd = (events_by_thread(Kind.AUTOGRAD) > 0) & ~main
    return [*np.flatnonzero(main).tolist(), *np.flatnonzero(autograd).tolist()]
