"""Where a run's time went, whether or not anything is wrong with it."""

from dataclasses import dataclass

import numpy as np

from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.analysis.steps import Grid, mean, quantile
from megatron.hotpath.formats.phases import OCCASIONAL


@dataclass(frozen=True)
class PhaseSummary:
    """Milliseconds per step."""

    ms: float  # the mean over ranks
    wait_ms: float  # of which, waiting for other ranks
    host_ms: float
    slowest_rank: int  # by own time: the phase less its waits
    slowest_rank_ms: float


@dataclass(frozen=True)
class SlowStep:
    step: int
    ms: float
    rank: int  # whose own time, in `phase`, was furthest above its median
    phase: str
    extra_ms: float


def summarise_phases(run: Run) -> dict[str, PhaseSummary]:
    summaries = {}
    for name, ms in run.phase_ms.items():
        if np.nanmax(ms) > 0 or np.nanmax(run.host_ms[name]) > 0:
            own = mean(run.own_ms(name), axis=1)
            summaries[name] = PhaseSummary(
                overall(ms),
                overall(run.wait_ms[name]),
                overall(run.host_ms[name]),
                run.ranks[int(own.argmax())],
                float(own.max()),
            )
    return summaries


def slow_steps(run: Run, limit: int = 5) -> list[SlowStep]:
    """Steps half as long again as the median. A single hiccup is no finding, but is shown here."""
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
            SlowStep(
                run.steps[column],
                float(step_ms[column]),
                run.ranks[row],
                names[phase],
                float(extra[phase, row, i]),
            )
        )
    return found


def overall(grid: Grid) -> float:
    return float(mean(grid.reshape(-1), axis=0))
