"""Finds a trace's compiles by torch.compile, and the function that each was for.

torch's events for a compile do not name the function. But the compiled code runs straight after, in
a region that has the compile's id, and with Python stacks the function's frame is first in there.
"""

import numpy as np

from megatron.hotpath.analysis.sources.traces import names
from megatron.hotpath.analysis.sources.traces.device import Device
from megatron.hotpath.analysis.sources.traces.intervals import Intervals, Rows
from megatron.hotpath.analysis.sources.traces.names import Kind
from megatron.hotpath.analysis.sources.traces.stacks import spell_out, stacks_of
from megatron.hotpath.analysis.sources.traces.summary import TracedCompile
from megatron.hotpath.analysis.sources.traces.table import ROW, Trace
from megatron.hotpath.analysis.sources.traces.timeline import NO_STEP, Timeline

_SOON_US = 20_000.0  # a region that begins later than this after a compile is another function's


def compiles(trace: Trace, timeline: Timeline, device: Device) -> list[TracedCompile]:
    """Return the compiles that held up a step, in order."""
    rows = trace.select(Kind.COMPILE)
    if not len(rows := rows.compress(timeline.in_foreground(rows))):
        return []
    # One compile has several events, each inside the one before.
    spans = Intervals.of(rows)
    rows = rows.take(np.searchsorted(rows["start"], spans.start))
    rows["end"] = spans.end
    lengths = spans.end - spans.start
    costs = (lengths - device.fed.within(spans.start, spans.end)).clip(0)
    regions = trace.select(Kind.COMPILED_REGION)
    found = []
    for row, stack, step, us, cost in zip(
        rows, stacks_of(trace, rows), timeline.step_at(spans.start), lengths, costs, strict=True
    ):
        if step == NO_STEP:
            continue
        frames, phase = spell_out(trace, stack)
        region = _region_after(row, regions)
        found.append(
            TracedCompile(
                step=timeline.numbers[step],
                phase=phase,
                total_us=float(us),
                cost_us=float(cost),
                id="" if region is None else trace.names[region["name"]].partition(": ")[2],
                function="" if region is None else _first_frame_in(trace, region),
                caller=next(filter(_is_outside_torch, reversed(frames)), ""),
            )
        )
    return found


def _region_after(compile_: np.void, regions: Rows) -> np.void | None:
    first, last = np.searchsorted(regions["start"], compile_["end"] + np.array([0, _SOON_US]))
    return next((row for row in regions[first:last] if row["thread"] == compile_["thread"]), None)


def _first_frame_in(trace: Trace, region: np.void) -> str:
    found = [np.empty(0, ROW)]
    for block, (first, last) in zip(trace.blocks, trace.block_extents, strict=True):
        if first <= region["end"] and region["start"] <= last:
            inside = (block["start"] >= region["start"]) & (block["start"] < region["end"])
            found.append(block.compress(inside & (block["thread"] == region["thread"])))
    rows = np.concatenate(found)
    rows = rows.compress(trace.are(rows, Kind.PYTHON))
    name = trace.names[rows["name"][rows["start"].argmin()]] if len(rows) else ""
    return name if names.frame(name) else ""


def _is_outside_torch(name: str) -> bool:
    frame = names.frame(name)
    return frame is not None and "/torch/" not in f"/{frame[0]}" and frame[0] != "contextlib.py"
