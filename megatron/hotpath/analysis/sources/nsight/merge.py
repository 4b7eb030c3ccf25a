"""Joins the summaries of the consecutive parts of one rank's capture."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from megatron.hotpath.analysis.sources.traces.device import GAPS_KEPT
from megatron.hotpath.analysis.sources.traces.intervals import Intervals
from megatron.hotpath.analysis.sources.traces.names import Kind
from megatron.hotpath.analysis.sources.traces.summary import (
    ByStep,
    CallSite,
    DeviceTime,
    HostStall,
    RankSummary,
    TraceStep,
)
from megatron.hotpath.analysis.sources.traces.table import Trace


def merge(parts: Iterable[Trace], summarize: Callable[[Trace], RankSummary]) -> RankSummary:
    whole, began, first_kernel, done = None, 0.0, None, 0.0
    for trace in parts:
        part, busy = summarize(trace), Intervals.of(trace.select(Kind.DEVICE))
        if whole is None:
            began = trace.extent.start
        if part.device:
            first_kernel = float(busy.start[0]) if first_kernel is None else first_kernel
            before = (whole and whole.device) or DeviceTime(0, 0, 0, 0)
            # A kernel of the part before may still be running.
            twice = float((busy.end.clip(max=done) - busy.start).clip(0).sum())
            done = max(done, float(busy.end[-1]))
            span, working = done - first_kernel, before.busy_us + part.device.busy_us - twice
            exposed = before.exposed_comm_us + part.device.exposed_comm_us
            part = replace(part, device=DeviceTime(span, working, span - working, exposed))
        gaps = [replace(gap, at_us=gap.at_us + trace.extent.start - began) for gap in part.gaps]
        whole = part if whole is None else _joined(whole, replace(part, gaps=gaps))
    assert whole is not None
    return whole


def _joined(a: RankSummary, b: RankSummary) -> RankSummary:
    # Start-up and shutdown have no step markers. If any part has markers, the parts that have none
    # do not count as steps.
    marked = a.has_steps or b.has_steps
    counts = [a.has_steps == marked, b.has_steps == marked]

    def by_step(*both: ByStep) -> ByStep:
        first, second = (
            each if counted else {} for each, counted in zip(both, counts, strict=True)
        )
        return first | {step: figures + first.get(step, 0) for step, figures in second.items()}

    def stall(x: HostStall, y: HostStall) -> HostStall:
        longest, steps = max(x.longest_us, y.longest_us), by_step(x.by_step, y.by_step)
        return HostStall(
            x.count + y.count, x.total_us + y.total_us, longest, x.cost_us + y.cost_us, steps
        )

    def sites(*both: list[CallSite]) -> list[CallSite]:
        first, second = ({(s.stack, s.phase, s.background): s for s in each} for each in both)
        found = []
        for key, site in (first | second).items():
            x, y = (
                e.get(key) or replace(site, count=0, total_us=0, by_step={})
                for e in (first, second)
            )
            steps = by_step(x.by_step, y.by_step)
            found.append(
                replace(
                    site, count=x.count + y.count, total_us=x.total_us + y.total_us, by_step=steps
                )
            )
        return sorted(found, key=lambda site: (site.background, -site.total_us))

    if marked:
        steps = [step for part in (a, b) if part.has_steps for step in part.steps]
    else:
        steps = [_as_one(*a.steps, *b.steps)]
    return replace(
        b if counts[1] else a,
        has_labels=a.has_labels or b.has_labels,
        has_operators=a.has_operators or b.has_operators,
        steps=steps,
        device=b.device or a.device,
        file_calls=sites(a.file_calls, b.file_calls),
        host_waits=sites(a.host_waits, b.host_waits),
        gaps=sorted([*a.gaps, *b.gaps], key=lambda gap: -gap.duration_us)[:GAPS_KEPT],
        compiles=[*a.compiles, *b.compiles],
        loader=stall(a.loader, b.loader),
        gc=stall(a.gc, b.gc),
        allocator=stall(a.allocator, b.allocator),
        lost_kernels=a.lost_kernels + b.lost_kernels,
        warnings=list(dict.fromkeys([*a.warnings, *b.warnings])),
    )


def _as_one(a: TraceStep, b: TraceStep) -> TraceStep:
    """Add up two parts of a capture that has no step markers, as a single step.

    The collectives are dropped, because the parts end at different collectives on each rank.
    """

    def added(x: dict[str, float], y: dict[str, float]) -> dict[str, float]:
        return {phase: x.get(phase, 0) + y.get(phase, 0) for phase in x | y}

    work = replace(
        b.work,
        own_us=added(a.work.own_us, b.work.own_us),
        wait_us=added(a.work.wait_us, b.work.wait_us),
        starved_us=a.work.starved_us + b.work.starved_us,
        unknown_us=a.work.unknown_us + b.work.unknown_us,
    )
    return replace(
        b,
        total_us=a.total_us + b.total_us,
        elapsed_us=a.elapsed_us + b.elapsed_us,
        device=b.device or a.device,
        collectives=None,
        work=work,
    )
