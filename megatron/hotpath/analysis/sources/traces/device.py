"""The GPU's side of a trace: when it was busy, when it had nothing to do, and its longest gaps."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from megatron.hotpath.analysis.sources.traces.intervals import Intervals, Rows, Times
from megatron.hotpath.analysis.sources.traces.names import Kind
from megatron.hotpath.analysis.sources.traces.stacks import spell_out, stacks_of
from megatron.hotpath.analysis.sources.traces.summary import DeviceTime, Gap
from megatron.hotpath.analysis.sources.traces.table import NO_LINK, ROW, Trace
from megatron.hotpath.analysis.sources.traces.timeline import NO_STEP, Timeline

GAPS_KEPT = 5


class _LostKernels(NamedTuple):
    launches: int
    may_have_run: Intervals


class _Progress(NamedTuple):
    launched: Times  # the time of each launch, ascending
    done: Times  # at index n, when the GPU had finished the first n launches


class Device:
    def __init__(self, trace: Trace, timeline: Timeline) -> None:
        self._trace = trace
        self._timeline = timeline
        self.events = trace.select(Kind.DEVICE)
        self.busy = Intervals.of(self.events)
        self.idle = self.busy.gaps()
        self.compute = Intervals.of(self.events.compress(trace.are(self.events, Kind.COMPUTE)))

        calls = trace.select(Kind.RUNTIME)
        calls = calls.compress(calls["link"] != NO_LINK)
        # Where an event's launch is not in the trace, the event itself stands in for the launch.
        self.launches, queued = self.events.copy(), self.events["start"]
        if len(calls):
            calls = calls.take(np.argsort(calls["link"], kind="stable"))
            nearest = calls.take(np.searchsorted(calls["link"], self.events["link"]), mode="clip")
            found = nearest["link"] == self.events["link"]
            self.launches[found] = nearest[found]
            # Correlation ids increase, so an event was launched no later than the call with the
            # next id in the trace.
            known = (nearest["link"] >= self.events["link"]) & (self.events["link"] != NO_LINK)
            queued = np.where(known, np.minimum(queued, nearest["start"]), queued)
        self.lost, self.unknown = self._lost(calls.compress(trace.are(calls, Kind.LAUNCH)))
        # `fed` is the time in which the GPU had work running or queued, or may have had. Only idle
        # time outside it is blamed on the host.
        self.fed = Intervals.merge([Intervals.union(queued, self.events["end"]), self.unknown])

    def _lost(self, launches: Rows) -> _LostKernels:
        """Count the launches whose kernel is missing, and find when those kernels may have run.

        A missing kernel may have run from its launch until the next recorded kernel began.
        """
        timed = self.events["end"] > self.events["start"]
        lost = launches.compress(~np.isin(launches["link"], self.events["link"][timed]))
        if not timed.any():
            until = lost["start"] + self._trace.extent.end
            return _LostKernels(len(lost), Intervals.union(lost["start"], until))
        order = np.argsort(self.launches["start"][timed], kind="stable")
        launched, ran = self.launches["start"][timed][order], self.events["start"][timed][order]
        until = np.append(ran, self._trace.extent.end)[np.searchsorted(launched, lost["start"])]
        # A profiler that stops leaves a few launches behind, whose kernels have yet to run.
        stopped = lost["start"] >= launched[-1]
        count = len(lost) if stopped.sum() > len(launched) / 10 else int((~stopped).sum())
        return _LostKernels(count, Intervals.union(lost["start"], np.maximum(until, lost["start"])))

    def caught_up(self, times: Times) -> Times:
        """Return when the GPU had finished all but the collectives launched before each time."""
        launched, done = self._progress
        return np.asarray(np.maximum(times, done[np.searchsorted(launched, times)]))

    @cached_property
    def _progress(self) -> _Progress:
        own = ~self._trace.are(self.events, Kind.COMM)
        order = np.argsort(launched := self.launches["start"][own], kind="stable")
        done = np.maximum.accumulate(self.events["end"][own][order])
        return _Progress(launched[order], np.append(-np.inf, done))

    def time(self, events: Rows) -> DeviceTime | None:
        if not len(events):
            return None
        busy = Intervals.of(events)
        span = float(busy.end[-1] - busy.start[0])
        comm = Intervals.of(events.compress(self._trace.are(events, Kind.COMM)))
        exposed = max(0.0, comm.total - self.compute.overlap(comm))
        return DeviceTime(span, busy.total, max(0.0, span - busy.total), exposed)

    def events_by_step(self) -> list[Rows]:
        """Return each step's device events.

        The GPU runs behind the host, so an event belongs to the step that launched it.
        """
        return self._timeline.by_step(self.events, self.launches["start"])

    def blocked_launches(self) -> Rows:
        """Return the copy calls that are asynchronous by name, but wait for their copy."""
        rows = self.launches.compress(self._trace.are(self.events, Kind.BLOCKING_COPY))
        return rows.compress(
            self._trace.are(rows, Kind.RUNTIME) & ~self._trace.are(rows, Kind.WAIT)
        )

    def longest_gaps(self) -> list[Gap]:
        longest = np.argsort(self.idle.start - self.idle.end, kind="stable")[:GAPS_KEPT]
        start, end = self.idle.start[longest], self.idle.end[longest]
        # Take the stack of the thread that ended the gap, or else of the training thread.
        enders = self.launches["thread"][np.searchsorted(self.events["start"], end)]
        probes = np.zeros(2 * len(start), ROW)
        probes["start"] = np.tile(start + (end - start) / 4, 2)
        probes["end"] = np.tile(end - (end - start) / 4, 2)
        probes["name"] = -1
        probes["thread"] = [*enders, *(self._timeline.threads[:1] or [-1]) * len(start)]
        seen = [spell_out(self._trace, stack) for stack in stacks_of(self._trace, probes)]
        gaps, starved = [], (end - start - self.fed.within(start, end)).clip(0)
        for i, step in enumerate(self._timeline.step_at((start + end) / 2)):
            stack, phase = seen[i] if seen[i].frames else seen[i + len(start)]
            marked = self._timeline.marked and step != NO_STEP
            number = self._timeline.numbers[step] if marked else None
            at = float(start[i] - self._trace.extent.start)
            gaps.append(Gap(at, float(end[i] - start[i]), float(starved[i]), number, phase, stack))
        return gaps
