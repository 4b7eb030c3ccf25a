"""Causes that the record times directly: collections, fetches and saves."""

from collections.abc import Iterator

import numpy as np

from megatron.hotpath.analysis.diagnosis.floors import RECURRING, Floors
from megatron.hotpath.analysis.diagnosis.lateness import its_own
from megatron.hotpath.analysis.diagnosis.suspects import Suspect, ranks_of, when, who
from megatron.hotpath.analysis.model.replay import Model
from megatron.hotpath.analysis.model.work import Cure
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.analysis.steps import mean, peer_baseline, quantile, worst
from megatron.hotpath.formats.advice import ASYNC_SAVE


def gc_pauses(model: Model, floors: Floors) -> tuple[Suspect, bool]:
    """And whether they recur. Python makes one full collection soon after start-up."""
    run, paused = model.run, model.work.ms["gc"]
    by_step, by_rank = worst(paused), mean(paused, axis=1)
    others = paused.copy()
    others[np.arange(len(paused)), paused.argmax(axis=1)] = 0
    recurs = worst(others).mean() >= floors.cost / 2 or (by_step >= floors.burst).sum() > RECURRING
    recurs |= bool(run.traced) and by_step.mean() >= floors.steady / 2  # too short to see it twice
    rows, top = by_rank >= by_rank.max() / 2, int(by_rank.argmax())
    # Many ranks that each pause seldom cost more than the few that pause most.
    if worst(paused[rows]).mean() < 0.75 * by_step.mean():
        rows = (paused >= floors.cost).any(axis=1)
    suspect = Suspect(
        "gc",
        ranks_of(run, rows),
        f"Python's garbage collector held a rank up {when(run, by_step >= floors.cost)}, for up to "
        f"{by_step.max():,.1f} ms. {who(run, top)} paused most: {by_rank[top]:,.1f} ms per step "
        f"in {np.nansum(run.counts['gc_pauses'][top]):,.0f} collections.",
        "Remove any gc.collect() from the step. Add --hotpath-enable steady-gc, so that "
        "collections are short, and all ranks make them together."
        + " Without hotpath, use --manual-gc --manual-gc-interval N."
        * bool(run.traced),
        Cure({"gc": paused}),
    )
    return suspect, bool(recurs and by_step.mean() >= floors.cost)


def data_waits(model: Model, floors: Floors) -> Iterator[Suspect]:
    run, fetch = model.run, model.work.ms["data"]
    proof = fetch - np.nan_to_num(run.counts["cpu_wait_us"]) / 1000
    # Every fetch takes some time, so a rank that is like its peers has an allowance.
    rows = quantile(proof, 0.5, axis=1) >= floors.fetch
    behind = fetch - peer_baseline(fetch, run.roles)
    rows |= its_own(behind, fetch - proof, run.roles, floors).any(axis=1)
    # A shared file system stalls a different rank each time.
    stalled = proof - floors.steady >= floors.burst
    if stalled[~rows].any(axis=0).sum() >= RECURRING:
        rows |= stalled.any(axis=1)
    if not rows.any() or len(run.steps) < floors.recurring:
        return
    top = int(np.where(rows, mean(fetch, axis=1), -1).argmax())
    usual = 0.0 if rows.all() else float(np.median(quantile(fetch[~rows], 0.5, axis=1)))
    lost = np.where(rows[:, None], fetch - usual, 0).clip(0)
    if worst(lost).mean() < floors.cost:
        return
    others = "" if rows.all() else f", against {usual:,.1f} ms on the other ranks"
    yield Suspect(
        "data_wait",
        ranks_of(run, rows),
        f"Batches came late {when(run, worst(lost) >= min(floors.steady, floors.burst))}. "
        f"{who(run, top)} spent {fetch[top].mean():,.1f} ms per step fetching them{others}.",
        "Raise --num-workers, and keep heavy work out of the dataset. `hotpath storage` measures "
        "whether the storage under the data can keep up.",
        Cure({"data": lost}),
    )


def saves(run: Run, floors: Floors) -> Suspect:
    saving = run.phase_ms["checkpoint"]
    by_step = worst(saving)
    felt = by_step >= floors.cost
    took = [f"{ms:,.0f}" for ms in by_step[felt]]
    each = " and ".join(filter(None, [", ".join(took[:-1]), *took[-1:]]))
    if len(took) > 4:
        each = f"{by_step[felt].min():,.0f} to {by_step.max():,.0f}"
    return Suspect(
        "checkpoint",
        ranks_of(run, (saving >= floors.cost).any(axis=1)),
        f"Training stood still for a checkpoint {when(run, felt)}, for {each} ms.",
        f"Use a longer --save-interval, faster storage for --save, or {ASYNC_SAVE}.",
        mean(saving, axis=0),
    )
