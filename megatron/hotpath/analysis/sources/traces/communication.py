"""Finds one rank's collectives and transfers, and how much of each no computation hid."""

import numpy as np

from megatron.hotpath.analysis.sources.traces.device import Device
from megatron.hotpath.analysis.sources.traces.intervals import Intervals, Rows, Times
from megatron.hotpath.analysis.sources.traces.names import Kind
from megatron.hotpath.analysis.sources.traces.summary import Collectives
from megatron.hotpath.analysis.sources.traces.table import Trace
from megatron.hotpath.analysis.sources.traces.timeline import Timeline, foreground_time

_BETWEEN_OPERATORS_US = 2000.0  # a pause this short is Python at work, not a wait
# `transfer` marks a send or receive that may be between pipeline stages. Sends and receives inside
# a pass belong to context or expert groups, and are not marked.
_ROW = np.dtype(
    [("start", "f8"), ("end", "f8"), ("exposed", "f8"), ("channel", "i4"), ("transfer", "?")]
)


class Communication:
    def __init__(self, trace: Trace, timeline: Timeline, device: Device) -> None:
        comm = trace.are(device.events, Kind.COMM)
        events, begun = device.events.compress(comm), device.launches["start"][comm]
        hidden, passes = device.compute, Intervals.merge([])
        if not len(events) and trace.has(Kind.GLOO):
            # gloo runs on the host, where a run of operators hides it as kernels hide NCCL.
            events = trace.select(Kind.GLOO)
            begun, operators = events["start"], foreground_time(trace, timeline, Kind.TENSOR_OP)
            hidden = Intervals.merge([hidden, operators], bridging=_BETWEEN_OPERATORS_US)
            # A gloo transfer lasts until something waits for it, which may be a pass later.
            passes = foreground_time(trace, timeline, Kind.FORWARD_PASS | Kind.BACKWARD_PASS)

        rows = np.empty(len(events), _ROW)
        rows["start"], rows["end"] = events["start"], events["end"]
        numbers: dict[tuple[str, str], int] = {}
        rows["channel"] = [
            numbers.setdefault((trace.groups.get(link, ""), trace.names[name]), len(numbers))
            for link, name in zip(events["link"].tolist(), events["name"].tolist(), strict=True)
        ]
        self._channels = list(numbers)
        rows["transfer"] = trace.are(events, Kind.TRANSFER)
        if rows["transfer"].any():
            inside = Kind.FORWARD_PASS | Kind.BACKWARD | Kind.ALL_TO_ALL
            rows["transfer"] &= ~foreground_time(trace, timeline, inside).holds(begun)
        self.exposed = Intervals.merge([])
        for which, also in ((~rows["transfer"], []), (rows["transfer"], [passes])):
            cover = Intervals.merge([hidden, self.exposed, *also])
            rows["exposed"][which] = _exposed(rows["start"][which], rows["end"][which], cover)
            self.exposed = Intervals.merge([self.exposed, Intervals.of(rows[which]).without(cover)])
        self.by_step = timeline.by_step(rows, begun)

    def collectives(self, rows: Rows) -> Collectives | None:
        if not len(rows):
            return None
        numbers, counts = np.unique(rows["channel"], return_counts=True)
        # Channel numbers differ from file to file, so sort by the channels' names.
        named = sorted(
            zip((self._channels[n] for n in numbers), counts.tolist(), numbers, strict=True)
        )
        rows = np.concatenate([rows.compress(rows["channel"] == number) for *_, number in named])
        return Collectives(tuple((*channel, count) for channel, count, _ in named), rows)


def _exposed(start: Times, end: Times, hidden: Intervals) -> Times:
    """Return the part of each event that is not `hidden`.

    Where two events overlap, the overlap counts for the earlier one.
    """
    start = np.maximum(start, np.append(-np.inf, np.maximum.accumulate(end)[:-1]))
    end = np.maximum(start, end)
    return (end - start - hidden.within(start, end)).clip(0)
