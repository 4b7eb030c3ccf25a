"""The host's side of a trace: its file calls and waits by call site, and its stalls."""

from collections import defaultdict

import numpy as np

from megatron.hotpath.analysis.sources.traces import names
from megatron.hotpath.analysis.sources.traces.device import Device
from megatron.hotpath.analysis.sources.traces.intervals import Intervals, Rows, Times
from megatron.hotpath.analysis.sources.traces.names import Kind
from megatron.hotpath.analysis.sources.traces.stacks import Stack, spell_out, stacks_of
from megatron.hotpath.analysis.sources.traces.summary import ByStep, CallSite, HostStall
from megatron.hotpath.analysis.sources.traces.table import Trace
from megatron.hotpath.analysis.sources.traces.timeline import NO_STEP, Timeline, foreground_time
from megatron.hotpath.formats import known_sites

_REFILL_US = 1000.0  # GPU idle time this soon after a wait is blamed on the wait
_PROFILER_FILES = ("torch/profiler/profiler.py", "torch/autograd/profiler.py")


def file_calls(trace: Trace, timeline: Timeline, device: Device) -> list[CallSite]:
    rows = trace.select(Kind.FILE)
    return _by_site(trace, timeline, rows, _starved(rows["start"], rows["end"], device), "file_io")


def host_waits(trace: Trace, timeline: Timeline, device: Device) -> list[CallSite]:
    rows = np.concatenate([trace.select(Kind.WAIT), device.blocked_launches()])
    rows = rows.take(np.argsort(rows["end"], kind="stable"))
    if len(rows) and _closes_the_trace(trace, rows[-1]):
        rows = rows[:-1]
    return _by_site(trace, timeline, rows, _idle_after(rows, device.fed.gaps()), "host_sync")


def stall(trace: Trace, timeline: Timeline, device: Device, kind: Kind) -> HostStall:
    """Total the time in events of one kind, such as the loader's or the garbage collector's."""
    rows = trace.select(kind)
    # Garbage collection holds the GIL and allocation holds the driver's lock, so these two count on
    # any thread.
    counted = timeline.in_steps(rows)
    if kind not in (Kind.GC, Kind.ALLOCATOR):
        counted &= timeline.in_foreground(rows)
    spent = Intervals.of(rows.compress(counted))
    cost = max(0.0, spent.total - device.busy.overlap(spent))
    longest = float((spent.end - spent.start).max(initial=0))
    by_step = _by_step(timeline, spent.start, spent.end, _starved(spent.start, spent.end, device))
    return HostStall(len(spent.start), spent.total, longest, cost, by_step)


def _starved(start: Times, end: Times, device: Device) -> Times:
    """Return how much of each interval the GPU spent with nothing running or queued."""
    return (end - start - device.fed.within(start, end)).clip(0)


def _by_step(timeline: Timeline, start: Times, end: Times, cost: Times) -> ByStep:
    steps, places = np.unique(timeline.step_at(start), return_inverse=True)
    sums = np.array([np.bincount(places, weights) for weights in (None, end - start, cost)]).T
    pairs = zip(steps.tolist(), sums, strict=True)
    return {timeline.numbers[step]: figures for step, figures in pairs if step != NO_STEP}


def _closes_the_trace(trace: Trace, wait: np.void) -> bool:
    """Return whether this is the wait with which the profiler drains the device as it stops."""
    return "DeviceSynchronize" in trace.names[wait["name"]] and not any(
        (block["start"] > wait["end"]).any() for block in trace.scan(Kind.DEVICE)
    )


def _idle_after(waits: Rows, idle: Intervals) -> Times:
    """Return the GPU idle time that each wait caused.

    The GPU works during a wait, and is idle afterwards until the next launch. Without the wait the
    host would have been ahead by the wait's length, so removing it can gain no more than that.
    """
    end = waits["end"]
    gap_end = np.append(idle.end, -np.inf)[np.searchsorted(idle.start, end, side="right") - 1]
    until = np.minimum(np.maximum(gap_end, end + _REFILL_US), np.append(end[1:], np.inf))
    return np.minimum(idle.within(end, until), end - waits["start"])


def _by_site(
    trace: Trace, timeline: Timeline, rows: Rows, cost: Times, cause: known_sites.Cause
) -> list[CallSite]:
    # A compile reads sources, writes caches and times kernels. All that is the compile's cost.
    kept = ~foreground_time(trace, timeline, Kind.COMPILE).holds(rows["start"])
    rows, cost = rows.compress(kept), cost[kept]
    background = ~timeline.in_foreground(rows)
    by_stack: dict[tuple[int, Stack, bool], list[int]] = defaultdict(list)
    for index, key in enumerate(
        zip(rows["name"].tolist(), stacks_of(trace, rows), background.tolist(), strict=True)
    ):
        by_stack[key].append(index)
    # Stacks that differ only in their step, or above the autograd node, are one site.
    sites: dict[tuple[tuple[str, ...], str, bool], list[int]] = defaultdict(list)
    for (name, stack, in_background), indices in by_stack.items():
        frames, phase = spell_out(trace, stack)
        sites[(*frames, trace.names[name]), phase, in_background] += indices

    found = []
    for (frames, phase, in_background), indices in sites.items():
        python = list(filter(None, map(names.frame, frames)))
        if _is_the_profilers_own(python):
            continue
        start, end = rows["start"][indices], rows["end"][indices]
        found.append(
            CallSite(
                call=names.file_call(frames[-1]) or frames[-1],
                stack=frames,
                phase=phase,
                background=in_background,
                known=known_sites.explain(python, cause),
                count=len(indices),
                total_us=float((end - start).sum()),
                by_step={} if in_background else _by_step(timeline, start, end, cost[indices]),
            )
        )
    return sorted(found, key=lambda site: (site.background, -site.total_us))


def _is_the_profilers_own(frames: list[known_sites.Frame]) -> bool:
    return any(
        file.endswith(_PROFILER_FILES) and function in ("step", "stop", "__exit__")
        for file, function in frames
    )
