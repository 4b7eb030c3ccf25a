"""A run whose steps grow longer."""

from collections.abc import Iterator

import numpy as np

from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.analysis.records.lateness import WORK
from megatron.hotpath.analysis.records.measures import Floors, LostTime, Series, quantile, worst
from megatron.hotpath.analysis.sources.records.run import Run

_LEAST_STEPS = 16


def slowdown(run: Run, floors: Floors, explained_ms: Series) -> Iterator[LostTime]:
    """`explained_ms` is what other findings cost in each step; it is not counted twice."""
    # While the batch size ramps up, steps are meant to grow.
    microbatches = worst(run.counts["microbatches"])
    columns = np.flatnonzero(microbatches == microbatches[-1])
    if len(columns) < _LEAST_STEPS:
        return
    step_ms = quantile(run.ordinary_ms, 0.5, axis=0)
    rest = step_ms - explained_ms
    early, *_, late = np.array_split(columns, 4)
    before = float(np.median(rest[early]))
    # The quickest late steps against the slowest early ones, and a busy machine is no excuse.
    proof = rest - worst(run.counts["cpu_wait_us"]) / 1000
    if np.quantile(proof[late], 0.25) - np.quantile(rest[early], 0.75) < floors.burst:
        return
    by_step = np.zeros(len(run.steps))
    by_step[columns] = rest[columns] - before
    if by_step.mean() < floors.cost:
        return

    parts = {name: run.own_ms(name) for name in (*WORK, "data", "gc")}
    parts["waiting for other ranks"] = run.ordinary_ms - run.own_ms()
    growth = {
        name: float(np.nanmean(ms[:, late]) - np.nanmean(ms[:, early]))
        for name, ms in parts.items()
    }
    part = max(growth, key=lambda name: growth[name])
    evidence = (
        f"A step took {np.median(step_ms[early]):,.1f} ms in steps {run.steps[early[0]]}-"
        f"{run.steps[early[-1]]} and {np.median(step_ms[late]):,.1f} ms in steps "
        f"{run.steps[late[0]]}-{run.steps[late[-1]]}. What grew most: {part}, by "
        f"{growth[part]:,.1f} ms."
    )
    advice = (
        "Look for something that grows with each step, such as a list, a cache or a hook added "
        "again and again; then for GPUs that throttle as they warm, or a busier network."
    )
    yield LostTime(Finding("slowdown", run.ranks, float(by_step.mean()), evidence, advice), by_step)
