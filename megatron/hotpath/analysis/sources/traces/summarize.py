"""Reduces one rank's events to its summary."""

import re
from pathlib import Path
from typing import Any

from megatron.hotpath.analysis.sources.traces import host, unknown_comm
from megatron.hotpath.analysis.sources.traces.communication import Communication
from megatron.hotpath.analysis.sources.traces.compiles import compiles
from megatron.hotpath.analysis.sources.traces.device import Device
from megatron.hotpath.analysis.sources.traces.names import Kind
from megatron.hotpath.analysis.sources.traces.step_work import WorkSplitter
from megatron.hotpath.analysis.sources.traces.summary import RankSummary, TraceStep
from megatron.hotpath.analysis.sources.traces.table import Trace
from megatron.hotpath.analysis.sources.traces.timeline import (
    elapsed,
    find_timeline,
    phase_spans,
    split,
)

_RANK_IN_NAME = re.compile(r"(?<![a-z])rank[-_]?(\d{1,9})(?!\d)", re.IGNORECASE)
_GROUP = re.compile(r"(PIPELINE|TENSOR|CONTEXT|EXPERT)_(?:MODEL_)?PARALLEL_GROUP")


def summarize(trace: Trace, path: Path) -> RankSummary:
    timeline = find_timeline(trace)
    device = Device(trace, timeline)
    comm = Communication(trace, timeline, device)
    launched = device.events_by_step()
    start, end = elapsed(timeline, launched)
    spans = phase_spans(trace, timeline)
    plain = phase_spans(trace, timeline, without=Kind.LABEL | Kind.PYTHON)
    steps = list(
        map(
            TraceStep,
            timeline.numbers,
            (timeline.end - timeline.start).tolist(),
            (end - start).tolist(),
            split(spans, timeline.start, timeline.end),
            split(plain, timeline.start, timeline.end),
            map(device.time, launched),
            map(comm.collectives, comm.by_step),
            WorkSplitter(trace, timeline, device, start, end).steps(spans, comm),
        )
    )
    rank = _count(trace.job.get("rank"))
    # `get_batch` also copies and broadcasts, so it stands in only where there is no DataLoader.
    loader = Kind.LOADER if trace.has(Kind.LOADER) else Kind.DATA
    return RankSummary(
        file=path,
        rank=rank or 0,
        rank_known=rank is not None,
        world_size=_count(trace.job.get("world_size")),
        groups=_groups(trace.job.get("pg_config")),
        has_steps=timeline.marked,
        has_stacks=trace.has(Kind.PYTHON),
        has_labels=trace.has(Kind.LABEL),
        has_operators=trace.has(Kind.OPERATOR | Kind.PYTHON),
        shows_files=trace.shows_files,
        cut=trace.cut,
        steps=steps,
        device=device.time(device.events),
        file_calls=host.file_calls(trace, timeline, device),
        host_waits=host.host_waits(trace, timeline, device),
        gaps=device.longest_gaps(),
        loader=host.stall(trace, timeline, device, loader),
        gc=host.stall(trace, timeline, device, Kind.GC),
        allocator=host.stall(trace, timeline, device, Kind.ALLOCATOR),
        compiles=compiles(trace, timeline, device),
        lost_kernels=device.lost,
        kernel_sample=unknown_comm.sample(trace, timeline.numbers, launched, start),
        warnings=trace.warnings,
    )


def rank_in_name(path: Path) -> int | None:
    found = _RANK_IN_NAME.search(path.name)
    return int(found[1]) if found else None


def _groups(config: Any) -> dict[str, tuple[int, ...]]:
    """Return the ranks of each of Megatron's process groups in a trace's `pg_config`."""
    found = {}
    for group in config if isinstance(config, list) else ():
        match group:
            case {"pg_desc": str(name), "ranks": [_, *_] as ranks}:
                if (kind := _GROUP.fullmatch(name)) and all(type(rank) is int for rank in ranks):
                    found[kind[1].lower()] = tuple(ranks)
    return found


def _count(value: object) -> int | None:
    """Return a whole number that a trace may have written as an integer, a float or a string."""
    match = re.fullmatch(r"([0-9]{1,9})(\.0)?", str(value))
    return int(match[1]) if match else None
