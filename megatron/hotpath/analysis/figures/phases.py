"""Summarizes where a run's time went, whether or not anything is wrong with it."""

from dataclasses import dataclass

import numpy as np

from megatron.hotpath.analysis.grids import Series, mean, quantile
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.formats.phases import OCCASIONAL


@dataclass(frozen=True)
class PhaseSummary:
    """One phase's milliseconds per step."""

    ms: float  # the mean over ranks
    wait_ms: float  # the part of `ms` spent waiting for other ranks
    host_ms: float
    slowest_rank: int  # by own time: the phase less its waits
    slowest_rank_ms: float


@dataclass(frozen=True)
class OutlierStep:
    step: int
    ms: float
    rank: int  # the rank whose own time in `phase` was furthest above its median
    phase: str
    extra_ms: float


def summarize_phases(run: Run) -> dict[str, PhaseSummary]:
    summaries = {}
    for name, ms in run.phase_ms.items():
        if np.nanmax(ms) > 0 or np.nanmax(run.host_ms[name]) > 0:
            own = run.per_step_by_rank(run.own_ms(name))
            summaries[name] = PhaseSummary(
                run.per_step(ms),
                run.per_step(run.wait_ms[name]),
                run.per_step(run.host_ms[name]),
                run.ranks[int(own.argmax())],
                float(own.max()),
            )
    return summaries


def outlier_steps(run: Run, limit: int = 5) -> list[OutlierStep]:
    """Return the slowest steps that took over 1.5 times the median step.

    A single slow step is no finding, but the report lists it.
    """
    step_ms = quantile(run.ordinary_ms, 0.5, axis=0)
    columns = [c for c in np.argsort(-step_ms)[:limit] if step_ms[c] > 1.5 * run.step_ms]
    if not columns:
        return []
    names = [name for name in run.phase_ms if name not in OCCASIONAL]
    extra = np.array(
        [own[:, columns] - quantile(own, 0.5, axis=1)[:, None] for own in map(run.own_ms, names)]
    )
    found = []
    for i, column in enumerate(columns):
        phase, row = np.unravel_index(np.nanargmax(extra[..., i]), extra.shape[:2])
        found.append(
            OutlierStep(
                run.steps[column],
                float(step_ms[column]),
                run.ranks[row],
                names[phase],
                float(extra[phase, row, i]),
            )
        )
    return found


def mean_phase_ms_by_step(run: Run) -> dict[str, Series]:
    """Return each step's own time by phase, and its waiting, as the mean over the ranks."""
    series = {name: mean(run.own_ms(name), axis=0) for name in run.phase_ms}
    series["waiting for other ranks"] = mean(run.total_ms, axis=0) - sum(series.values())
    return {
        name: run.in_each_step(ms.astype(np.float32))
        for name, ms in series.items()
        if ms.max() > 0.001
    }
