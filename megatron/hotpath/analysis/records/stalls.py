"""Losses that the record times directly: collections, fetches, transfers and checkpoints."""

from collections.abc import Iterator

import numpy as np

from megatron.hotpath.analysis.records.measures import (
    RECURRING,
    Floors,
    LostTime,
    beyond_noise,
    lost_time,
    mean,
    peer_baseline,
    quantile,
    when,
    who,
    worst,
)
from megatron.hotpath.analysis.sources.records.run import Run
from megatron.hotpath.formats.advice import ASYNC_SAVE


def gc_pauses(run: Run, floors: Floors) -> Iterator[LostTime]:
    paused = run.phase_ms["gc"]
    by_step = worst(paused)
    felt = by_step >= floors.cost
    # Python makes one full collection soon after start-up; that is no pattern yet.
    others = paused.copy()
    others[np.arange(len(paused)), np.nanargmax(paused, axis=1)] = 0
    again = worst(others)
    recurs = again.mean() >= floors.cost / 2 or (by_step >= floors.burst).sum() > RECURRING
    if by_step.mean() < floors.cost or not recurs:
        return
    by_rank = mean(paused, axis=1)
    rows = by_rank >= by_rank.max() / 2
    # Many ranks that each pause seldom cost more than the few that pause most.
    if worst(paused[rows]).mean() < 0.75 * by_step.mean():
        rows = (paused >= floors.cost).any(axis=1)
    top = int(by_rank.argmax())
    yield lost_time(
        run,
        "gc",
        rows,
        paused,
        f"Python's garbage collector held a rank up {when(run, felt)}, for up to "
        f"{by_step.max():,.1f} ms. {who(run, top)} paused most: {by_rank[top]:,.1f} ms per step "
        f"in {np.nansum(run.counts['gc_pauses'][top]):,.0f} collections.",
        "Remove any gc.collect() from the step. Add --hotpath-enable steady-gc, so that "
        "collections are short, and all ranks make them together.",
    )


def data_waits(run: Run, floors: Floors) -> Iterator[LostTime]:
    fetch = run.own_ms("data")
    cpu_wait = run.counts["cpu_wait_us"] / 1000
    # Every fetch takes some time, so a rank that is like its peers gets twice the allowance.
    rows = beyond_noise(fetch, cpu_wait + floors.steady, floors).any(axis=1)
    rows |= beyond_noise(fetch - peer_baseline(fetch, run.roles), cpu_wait, floors).any(axis=1)
    if not rows.any():
        # A shared file system stalls a different rank each time.
        stalled = fetch - cpu_wait >= floors.burst
        if stalled.any(axis=0).sum() < RECURRING:
            return
        rows = stalled.any(axis=1)
    top = int(np.where(rows, mean(fetch, axis=1), -1).argmax())
    usual = 0.0 if rows.all() else float(np.median(quantile(fetch[~rows], 0.5, axis=1)))
    lost = (fetch - usual).clip(0)
    felt = worst(lost[rows]) >= min(floors.steady, floors.burst)
    others = "" if rows.all() else f", against {usual:,.1f} ms on the other ranks"
    found = lost_time(
        run,
        "data_wait",
        rows,
        lost,
        f"Batches came late {when(run, felt)}. {who(run, top)} spent "
        f"{np.nanmean(fetch[top]):,.1f} ms per step fetching them{others}.",
        "Raise --num-workers, and keep heavy work out of the dataset. `hotpath storage` measures "
        "whether the storage under the data can keep up.",
    )
    if found.by_step.mean() >= floors.cost:
        yield found


def exposed_communication(run: Run, floors: Floors) -> Iterator[LostTime]:
    """What even the last rank to arrive waits for is the transfer itself."""
    # Without every rank, the last to arrive may be a missing one.
    if not run.on_device or not 1 < len(run.ranks) == run.starts[0].world_size:
        return
    waits = run.wait_ms["forward"] + run.wait_ms["grad_sync"] + run.wait_ms["optimizer"]
    least = np.nan_to_num(waits.min(axis=0))
    if np.median(least) < 2 * floors.burst:
        return
    yield lost_time(
        run,
        "exposed_comm",
        np.ones(len(run.ranks), dtype=bool),
        np.broadcast_to(least, waits.shape),
        f"Even the last rank to arrive waited {least.mean():,.1f} ms per step for gradients and "
        "parameters, with no computation to hide it.",
        "Use --overlap-grad-reduce and --overlap-param-gather. If they are on, raise "
        "--global-batch-size, or check the network with NCCL_DEBUG=INFO.",
    )


def checkpoint_stalls(run: Run, floors: Floors) -> Iterator[LostTime]:
    saving = run.phase_ms["checkpoint"]
    by_step = worst(saving)
    felt = by_step >= floors.cost
    if by_step.mean() < floors.cost:
        return
    yield lost_time(
        run,
        "checkpoint",
        (saving >= floors.cost).any(axis=1),
        saving,
        f"Training stood still for a checkpoint {when(run, felt)}, for "
        f"{by_step[felt].mean():,.0f} ms each time.",
        f"Use a longer --save-interval, faster storage for --save, or {ASYNC_SAVE}.",
    )
