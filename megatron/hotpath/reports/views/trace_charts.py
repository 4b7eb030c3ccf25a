"""The timeline and the heat map on the page of `hotpath trace --html`."""

from collections.abc import Sequence

import numpy as np

from megatron.hotpath.analysis.sources.traces.arrivals import Arrivals
from megatron.hotpath.analysis.sources.traces.model import RankSummary
from megatron.hotpath.analysis.step_times import StepTimes
from megatron.hotpath.reports import HeatMap, StepChart


def timeline(summaries: Sequence[RankSummary]) -> StepChart:
    times = _times(summaries)
    series = {phase: np.nanmean(grid, axis=0) for phase, grid in times.phase_ms.items()}
    return StepChart("Host time by phase, mean of the ranks", times.steps, series)


def heat_map(summaries: Sequence[RankSummary], arrivals: Sequence[Arrivals]) -> HeatMap:
    """By step time alone, the ranks that wait would look as slow as the late one, or slower."""
    times = _times(summaries)
    in_comm = {(rank.rank, s.step): s.in_comm_us / 1e3 for rank in arrivals for s in rank.steps}
    if not in_comm or not times.steps:
        return HeatMap("Step time", times.ranks, times.steps, times.total_ms)
    waits = [[in_comm.get((rank, step), np.nan) for step in times.steps] for rank in times.ranks]
    return HeatMap(
        "Each rank's own time: the job's step less the rank's time in collectives",
        times.ranks,
        times.steps,
        (np.nanmax(times.total_ms, axis=0) - np.array(waits)).clip(0),
    )


def _times(summaries: Sequence[RankSummary]) -> StepTimes:
    return StepTimes.from_rows(
        {
            (summary.rank, step.number): step.in_ms()
            for summary in summaries
            if summary.has_steps
            for step in summary.steps
        }
    )
