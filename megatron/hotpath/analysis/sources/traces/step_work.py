"""Splits one rank's steps into own time and waits, as a step record would.

Times are on the GPU's clock if the trace has device events.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from megatron.hotpath.analysis.sources.traces.communication import Communication
from megatron.hotpath.analysis.sources.traces.device import Device
from megatron.hotpath.analysis.sources.traces.intervals import Intervals, Rows, Times
from megatron.hotpath.analysis.sources.traces.names import Kind
from megatron.hotpath.analysis.sources.traces.summary import StepWork, Transfers
from megatron.hotpath.analysis.sources.traces.table import Trace
from megatron.hotpath.analysis.sources.traces.timeline import Timeline, foreground_time, split

_SHORT_GAP_US = 1000.0  # a gap this short is the host's time between two launches
_MIN_PASS_SHARE = (
    0.1  # work between two transfers is a pass if it is this share of the longest such work
)


class WorkSplitter:
    """Splits steps that run from `start` to `end`, by when both host and GPU are done with them."""

    def __init__(
        self, trace: Trace, timeline: Timeline, device: Device, start: Times, end: Times
    ) -> None:
        self._trace, self._timeline, self._device = trace, timeline, device
        self._start, self._end = start, end
        self._starts: dict[Kind, Times] = {}

    def steps(self, on_host: Mapping[str, Intervals], comm: Communication) -> Iterator[StepWork]:
        trace, timeline, device = self._trace, self._timeline, self._device
        # As in a record, garbage collection interrupts any phase, and `data` is the loader alone.
        # Both cost time only while the GPU has nothing to do.
        # A collection during a compile is part of the compile.
        compiling = foreground_time(trace, timeline, Kind.COMPILE)
        stalls = {"gc": Intervals.of(trace.select(Kind.GC)).without(compiling)}
        if "data" in on_host:
            loader = Kind.LOADER if trace.has(Kind.LOADER) else Kind.DATA
            stalls["data"] = foreground_time(trace, timeline, loader)
        stalls = {phase: span.without(device.fed) for phase, span in stalls.items()}
        spans = {"gc": stalls["gc"]} | {p: self._on_device(s) for p, s in on_host.items()} | stalls
        exposed = comm.exposed
        own = split({"waiting": exposed, **spans}, self._start, self._end)
        unknown = device.unknown.without(device.busy).within(self._start, self._end)
        gaps = device.fed.gaps()
        short = gaps.end - gaps.start < _SHORT_GAP_US
        starved = Intervals(gaps.start[short], gaps.end[short]).within(self._start, self._end)
        passes = [self._passes(kind, exposed) for kind in (Kind.FORWARD_PASS, Kind.BACKWARD_PASS)]
        calls = trace.select(Kind.SEND | Kind.RECEIVE)
        for i, (rows, step_calls) in enumerate(
            zip(comm.by_step, timeline.by_step(calls, calls["start"]), strict=True)
        ):
            forward, backward = (each[i] for each in passes)
            waits = _waits(rows, spans)
            # A collective may outlast the step that launched it.
            scale = own[i].pop("waiting") / max(sum(waits.values()), 1e-9)
            yield StepWork(
                own_us=own[i],
                wait_us={phase: us * scale for phase, us in waits.items()},
                pass_us=(forward[:, 1], backward[:, 1]),
                ahead=int((forward[:, 0] < backward[:, 0].min(initial=np.inf)).sum()),
                transfers=self._transfers(rows.compress(rows["transfer"]), step_calls, forward, i),
                starved_us=float(starved[i]),
                unknown_us=float(unknown[i]),
            )

    def _on_device(self, span: Intervals) -> Intervals:
        return Intervals.union(*map(self._device.caught_up, (span.start, span.end)))

    def _passes(self, kind: Kind, exposed: Intervals) -> list[Rows]:
        """Return, for each step, a row for each pass with its start and its own time."""
        span = foreground_time(self._trace, self._timeline, kind)
        start, end = map(self._device.caught_up, (span.start, span.end))
        steps = self._timeline.step_at(span.start)
        both = np.stack([start, end - start - exposed.within(start, end)], axis=1)
        return [both[steps == i] for i in range(len(self._start))]

    def _transfers(self, rows: Rows, calls: Rows, forward: Rows, step: int) -> Transfers | None:
        if not len(rows):
            return None
        between = rows["start"][1:] - np.maximum.accumulate(rows["end"])[:-1]
        least, sends = _MIN_PASS_SHARE * between.max(initial=0), self._trace.are(calls, Kind.SEND)
        if len(calls):
            leads = bool(sends[0])
        elif len(forward):
            leads = rows["start"][0] > forward[0, 0] + forward[0, 1] / 2
        else:
            leads = rows["start"][0] - self._start[step] > least
        passes, ahead = min(int((between > least).sum()), int(sends.sum()) or len(rows)), 0
        if not len(forward) and (backward := self._between(calls, Kind.AUTOGRAD) > 0).any():
            operators = self._between(calls, Kind.TENSOR_OP)
            passes = int(backward.sum())
            ahead = int((operators[: backward.argmax()] > _MIN_PASS_SHARE * operators.max()).sum())
        least_us = float((rows["end"] - rows["start"]).min())
        return Transfers(bool(len(calls) or len(forward)), bool(leads), passes, ahead, least_us)

    def _between(self, calls: Rows, kind: Kind) -> Times:
        """Count the events of `kind` that began between each call and the next."""
        if kind not in self._starts:
            blocks = (block["start"] for block in self._trace.scan(kind))
            self._starts[kind] = np.sort(np.concatenate([np.empty(0), *blocks]))
        return np.diff(np.searchsorted(self._starts[kind], calls["start"])).astype(float)


def _waits(rows: Rows, spans: Mapping[str, Intervals]) -> dict[str, float]:
    """Return the exposed communication by phase.

    A collective counts for the phase in which it ends.
    """
    left = ~rows["transfer"]
    waits = {"pipeline": float(rows["exposed"][~left].sum())}
    for phase, span in spans.items():
        if phase != "gc":
            here = left & span.holds(rows["end"] - 0.5)
            waits[phase], left = float(rows["exposed"][here].sum()), left & ~here
    return waits | {"other": float(rows["exposed"][left].sum())}
