"""The GPU's side of a trace: busy and idle time, exposed communication, and the longest gaps."""

import numpy as np

from megatron.hotpath.analysis.sources.traces.intervals import Intervals, Rows
from megatron.hotpath.analysis.sources.traces.model import Collectives, DeviceTime, Gap
from megatron.hotpath.analysis.sources.traces.names import Kind
from megatron.hotpath.analysis.sources.traces.stacks import spell_out, stacks_of
from megatron.hotpath.analysis.sources.traces.table import NO_LINK, ROW, Trace
from megatron.hotpath.analysis.sources.traces.timeline import NO_STEP, Timeline, foreground_time

GAPS_KEPT = 5
_BETWEEN_OPERATORS_US = 2000.0  # a pause this short is Python at work, not a wait


class Device:
    def __init__(self, trace: Trace, timeline: Timeline) -> None:
        self._trace = trace
        self._timeline = timeline
        self.events = trace.select(Kind.DEVICE)
        self.busy = Intervals.of(self.events)
        self.idle = self.busy.gaps()
        self._compute = Intervals.of(self.events.compress(trace.are(self.events, Kind.COMPUTE)))

        launches = trace.select(Kind.RUNTIME)
        launches = launches.compress(launches["link"] != NO_LINK)
        # An event whose launch is not in the trace stands in for it.
        self._launches = self.events.copy()
        if len(launches):
            launches = launches.take(np.argsort(launches["link"], kind="stable"))
            nearest = launches.take(
                np.searchsorted(launches["link"], self.events["link"]), mode="clip"
            )
            found = nearest["link"] == self.events["link"]
            self._launches[found] = nearest[found]

    def time(self, events: Rows) -> DeviceTime | None:
        if not len(events):
            return None
        busy = Intervals.of(events)
        span = float(busy.end[-1] - busy.start[0])
        comm = events.compress(self._trace.are(events, Kind.COMM))
        exposed = _exposed(comm, self._compute)
        return DeviceTime(span, busy.total, max(0.0, span - busy.total), exposed)

    def events_by_step(self) -> list[Rows]:
        """The GPU runs behind the host, so an event belongs to the step that launched it."""
        return self._by_step(self.events, self._launches)

    def collectives_by_step(self) -> list[Collectives | None]:
        comm = self._trace.are(self.events, Kind.COMM)
        rows, launches = self.events.compress(comm), self._launches.compress(comm)
        compute = self._compute
        if not len(rows) and self._trace.has(Kind.GLOO):
            # gloo runs on the host, where a run of operators hides it as kernels hide NCCL.
            rows = launches = self._trace.select(Kind.GLOO)
            operators = foreground_time(self._trace, self._timeline, Kind.TENSOR_OP)
            compute = Intervals.merge([compute, operators], bridging=_BETWEEN_OPERATORS_US)
        return [self._collectives(part, compute) for part in self._by_step(rows, launches)]

    def blocked_launches(self) -> Rows:
        """Calls that are asynchronous in name, but wait for their copy."""
        rows = self._launches.compress(self._trace.are(self.events, Kind.BLOCKING_COPY))
        return rows.compress(
            self._trace.are(rows, Kind.RUNTIME) & ~self._trace.are(rows, Kind.WAIT)
        )

    def longest_gaps(self) -> list[Gap]:
        longest = np.argsort(self.idle.start - self.idle.end, kind="stable")[:GAPS_KEPT]
        start, end = self.idle.start[longest], self.idle.end[longest]
        # Ask first the thread that ended the gap, then the training thread.
        enders = self._launches["thread"][np.searchsorted(self.events["start"], end)]
        probes = np.zeros(2 * len(start), ROW)
        probes["start"] = np.tile(start + (end - start) / 4, 2)
        probes["end"] = np.tile(end - (end - start) / 4, 2)
        probes["name"] = -1
        probes["thread"] = [*enders, *(self._timeline.threads[:1] or [-1]) * len(start)]
        seen = [spell_out(self._trace, stack) for stack in stacks_of(self._trace, probes)]
        gaps = []
        for i, step in enumerate(self._timeline.step_at((start + end) / 2)):
            stack, phase = seen[i] if seen[i][0] else seen[i + len(start)]
            marked = self._timeline.marked and step != NO_STEP
            number = self._timeline.numbers[step] if marked else None
            at = float(start[i] - self._trace.extent[0])
            gaps.append(Gap(at, float(end[i] - start[i]), number, phase, stack))
        return gaps

    def _by_step(self, rows: Rows, launches: Rows) -> list[Rows]:
        steps = self._timeline.step_at(launches["start"])
        order = np.argsort(steps, kind="stable")
        firsts = np.searchsorted(steps[order], np.arange(len(self._timeline.numbers)))
        return np.split(rows.take(order), firsts)[1:]

    def _collectives(self, rows: Rows, compute: Intervals) -> Collectives | None:
        if not len(rows):
            return None
        numbers, counts = np.unique(rows["name"], return_counts=True)
        # Name numbers differ from file to file, so order by the names themselves.
        named = sorted(
            (self._trace.names[number], count, number)
            for number, count in zip(numbers.tolist(), counts.tolist(), strict=True)
        )
        rows = np.concatenate([rows.compress(rows["name"] == number) for _, _, number in named])
        signature = tuple((name, count) for name, count, _ in named)
        return Collectives(
            signature, rows["start"].copy(), rows["end"].copy(), _exposed(rows, compute)
        )


def _exposed(comm: Rows, compute: Intervals) -> float:
    busy = Intervals.of(comm)
    return max(0.0, busy.total - compute.overlap(busy))
