"""Finds the stalls that the record times directly: garbage collection, data and checkpoints."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from megatron.hotpath.analysis.diagnosis.candidates import (
    Candidate,
    name_rank,
    name_steps,
    ranks_of,
)
from megatron.hotpath.analysis.diagnosis.lateness import persistent_lateness
from megatron.hotpath.analysis.diagnosis.thresholds import MIN_RECURRENCES, Thresholds
from megatron.hotpath.analysis.grids import max_over_ranks, peer_baseline, quantile
from megatron.hotpath.analysis.model.replay import StepModel
from megatron.hotpath.analysis.model.work import Fix
from megatron.hotpath.analysis.setups import setup_of
from megatron.hotpath.formats.advice import table
from megatron.hotpath.formats.advice.remedy import sentences


class GcPauses(NamedTuple):
    candidate: Candidate
    recurs: bool


def gc_pauses(model: StepModel, thresholds: Thresholds) -> GcPauses:
    """Return the candidate for garbage collection, and whether its pauses recur.

    Python makes one full collection soon after start-up, so a single pause is no finding.
    """
    run, paused = model.run, model.work.ms["gc"]
    by_step, by_rank = max_over_ranks(paused), run.per_step_by_rank(paused)
    others = paused.copy()
    others[np.arange(len(paused)), paused.argmax(axis=1)] = 0
    recurs = bool(
        run.per_step(max_over_ranks(others)) >= thresholds.cost / 2
        or (by_step >= thresholds.burst).sum() > MIN_RECURRENCES
    )
    # A trace is too short to show a long pause twice.
    recurs |= bool(run.traced) and run.per_step(by_step) >= thresholds.steady / 2
    rows, top = by_rank >= by_rank.max() / 2, int(by_rank.argmax())
    # If many ranks that each pause seldom cost more than the few that pause most, name them all.
    # In a sample, a few ranks pause most by chance.
    if run.per_step(max_over_ranks(paused[rows])) < (0.95 if run.sample else 0.75) * run.per_step(
        by_step
    ):
        rows = (paused >= thresholds.cost).any(axis=1)
    advice = sentences(
        setup_of(run),
        "Remove any gc.collect() from the step, and make fewer Python objects in it.",
        table.STEADY_GC,
        table.MANUAL_GC,
    )
    steps = name_steps(run, by_step >= thresholds.cost)
    candidate = Candidate(
        "gc",
        ranks_of(run, rows),
        f"Python's garbage collector held a rank up {steps}, for up to {by_step.max():,.1f} ms. "
        f"{name_rank(run, top)} paused most: {by_rank[top]:,.1f} ms per step "
        f"in {run.total(run.counts['gc_pauses'][top]):,.0f} collections.",
        advice,
        Fix({"gc": paused}),
    )
    return GcPauses(candidate, bool(recurs and run.per_step(by_step) >= thresholds.cost))


def data_waits(model: StepModel, thresholds: Thresholds) -> Iterator[Candidate]:
    """Yield a candidate if some ranks wait too long for their batches."""
    run, fetch = model.run, model.work.ms["data"]
    without_cpu_wait = fetch - np.nan_to_num(run.counts["cpu_wait_us"]) / 1000
    # Every fetch takes some time. Blame a rank that is over the allowance, or behind its peers.
    rows = quantile(without_cpu_wait, 0.5, axis=1) >= thresholds.fetch
    behind = fetch - peer_baseline(fetch, run.roles)
    rows |= persistent_lateness(behind, fetch - without_cpu_wait, run.roles, thresholds, run).any(
        axis=1
    )
    # A shared filesystem may stall a different rank each time.
    stalled = without_cpu_wait - thresholds.steady >= thresholds.burst
    if stalled[~rows].any(axis=0).sum() >= MIN_RECURRENCES:
        rows |= stalled.any(axis=1)
    if not rows.any() or len(run.steps) < thresholds.min_steps:
        return
    top = int(np.where(rows, run.per_step_by_rank(fetch), -1).argmax())
    usual = 0.0 if rows.all() else float(np.median(quantile(fetch[~rows], 0.5, axis=1)))
    lost = np.where(rows[:, None], fetch - usual, 0).clip(0)
    if run.per_step(max_over_ranks(lost)) < thresholds.cost:
        return
    others = "" if rows.all() else f", against {usual:,.1f} ms on the other ranks"
    steps = name_steps(run, max_over_ranks(lost) >= min(thresholds.steady, thresholds.burst))
    setup = setup_of(run)
    advice = sentences(
        setup,
        table.MORE_WORKERS,
        "Keep heavy work out of the dataset.",
        # `hotpath storage` reads as Megatron's own datasets do, which another loop may not use.
        "Check that the storage under the data can keep up."
        if setup.other_loop
        else "`hotpath storage` measures whether the storage under the data can keep up.",
    )
    yield Candidate(
        "data_wait",
        ranks_of(run, rows),
        f"Batches came late {steps}. {name_rank(run, top)} spent "
        f"{run.per_step(fetch[top]):,.1f} ms per step fetching them{others}.",
        advice,
        Fix({"data": lost}),
    )
