"""Reduce one trace file to its summary."""

import re
from collections.abc import Callable
from pathlib import Path

from megatron.hotpath.analysis.sources.traces import host
from megatron.hotpath.analysis.sources.traces.device import Device
from megatron.hotpath.analysis.sources.traces.model import RankSummary, TraceStep
from megatron.hotpath.analysis.sources.traces.names import Kind
from megatron.hotpath.analysis.sources.traces.table import load
from megatron.hotpath.analysis.sources.traces.timeline import (
    elapsed_times,
    find_timeline,
    phase_times,
)

_RANK_IN_NAME = re.compile(r"(?<![a-z])rank[-_]?(\d{1,9})(?!\d)", re.IGNORECASE)

NO_STACKS = (
    "no Python stacks, so file calls cannot be seen. Record them with "
    "--pytorch-profiler-collect-callstack (Megatron) or with_stack=True (torch.profiler)"
)


def summarize(path: Path, on_progress: Callable[[int], None] = lambda _: None) -> RankSummary:
    trace = load(path, on_progress)
    timeline = find_timeline(trace)
    device = Device(trace, timeline)
    launched = device.events_by_step()
    steps = [
        TraceStep(number, float(total), float(elapsed), phases, device.time(events), collectives)
        for number, total, elapsed, phases, events, collectives in zip(
            timeline.numbers,
            timeline.end - timeline.start,
            elapsed_times(timeline, launched),
            phase_times(trace, timeline),
            launched,
            device.collectives_by_step(),
            strict=True,
        )
    ]
    rank = _count(trace.job.get("rank"))
    if rank is None and (in_name := _RANK_IN_NAME.search(path.name)):
        rank = int(in_name[1])
    lacks = {
        "no step markers, so figures are for the whole trace": not timeline.marked,
        "no device events, so GPU time and waits cannot be told": not len(device.events),
        "no host operators, so phases and call sites cannot be told": not trace.has(
            Kind.OPERATOR | Kind.PYTHON
        ),
        NO_STACKS: not trace.has(Kind.PYTHON),
    }
    # `get_batch` also copies and broadcasts, so it stands in only where there is no DataLoader.
    loader = Kind.LOADER if trace.has(Kind.LOADER) else Kind.DATA
    return RankSummary(
        file=path,
        rank=rank or 0,
        rank_known=rank is not None,
        world_size=_count(trace.job.get("world_size")),
        has_steps=timeline.marked,
        has_stacks=trace.has(Kind.PYTHON),
        pipelined=trace.has(Kind.POINT_TO_POINT),
        steps=steps,
        device=device.time(device.events),
        file_calls=host.file_calls(trace, timeline),
        host_waits=host.host_waits(trace, timeline, device),
        gaps=device.longest_gaps(),
        loader=host.stall(trace, timeline, device, loader),
        gc=host.stall(trace, timeline, device, Kind.GC),
        allocator=host.stall(trace, timeline, device, Kind.ALLOCATOR),
        warnings=[*trace.warnings, *(note for note, applies in lacks.items() if applies)],
    )


def _count(value: object) -> int | None:
    match = re.fullmatch(r"([0-9]{1,9})(\.0)?", str(value))
    return int(match[1]) if match else None
