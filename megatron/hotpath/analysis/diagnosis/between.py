"""Judges the time between two updates, which only a loop on Core has."""

from collections.abc import Iterator

import numpy as np

from megatron.hotpath.analysis.diagnosis.candidates import name_rank, name_steps, ranks_of
from megatron.hotpath.analysis.diagnosis.lateness import persistent_lateness
from megatron.hotpath.analysis.diagnosis.thresholds import Thresholds
from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.analysis.grids import max_over_ranks, peer_baseline
from megatron.hotpath.analysis.sources.run import Run

_LEAST_SHARE = 0.3  # of the time from one update to the next
_WORTH_NAMING = 0.01
_DOING = {
    "outside": "on rollouts or other work outside the step",
    "evaluation": "on forward-only passes",
    "offload": "on offloading",
}
_ADVICE = {
    "outside": (
        "A faster step would gain little. If this is a rollout, shorten it, give it more GPUs, or "
        "let it run while the model trains. If it is loading or logging, move it to the "
        "background. `hotpath capture DIR stacks` shows what each rank is doing."
    ),
    "evaluation": (
        "Forward-only passes keep no activations, so give them larger microbatches than training "
        "has. If they are evaluation, run it less often."
    ),
    "offload": (
        "Offload only what the work between updates needs room for. If the model and the optimizer "
        "fit beside that work, turn offloading off."
    ),
}


def find(run: Run, thresholds: Thresholds) -> Iterator[Finding]:
    """Yield a finding if little of the time goes to training, and one for ranks that are late."""
    if run.starts[0].loop:
        yield from _little_training(run)
        yield from _late_ranks(run, thresholds)


def _little_training(run: Run) -> Iterator[Finding]:
    period = run.per_step(run.total_ms) or 1
    ms = {phase: run.per_step(run.phase_ms[phase]) for phase in _DOING}
    if sum(ms.values()) < _LEAST_SHARE * period:
        return
    training = run.per_step(run.ordinary_ms + run.phase_ms["other_models"])
    longest, *_ = by_size = sorted(ms, key=lambda phase: -ms[phase])
    spent = [
        f"{ms[p] / period:.0%} {_DOING[p]}" for p in by_size if ms[p] >= _WORTH_NAMING * period
    ]
    evidence = (
        f"From one update to the next, the job trains for {training / period:.0%} of the time. It "
        f"spends {', and '.join(spent)}."
    )
    if (waiting := run.per_step(run.wait_ms["outside"])) >= 0.1 * period:
        share = waiting / ms["outside"]
        evidence += f" Waiting for other ranks is {share:.0%} of the time outside the step."
    yield Finding("between_updates", [], sum(ms.values()), evidence, _ADVICE[longest])


def _late_ranks(run: Run, thresholds: Thresholds) -> Iterator[Finding]:
    """Yield a straggler whose own work between updates keeps the other ranks waiting."""
    everyone, own = [0] * len(run.ranks), np.nan_to_num(run.own_ms("outside"))
    queued = 0.0 if run.on_device else np.nan_to_num(run.counts["cpu_wait_us"]) / 1000
    late = persistent_lateness(
        own - peer_baseline(own, everyone), queued, everyone, thresholds, run
    )
    late = np.minimum(late, np.nan_to_num(max_over_ranks(run.wait_ms["outside"])))
    cost = run.per_step_by_rank(late)
    # The thresholds are shares of a step, and a rollout may be hundreds of steps long.
    rows = cost >= thresholds.cost * run.per_step(run.total_ms) / run.per_step(run.ordinary_ms)
    # Many loops have rank 0 generate for all ranks.
    rows[0] &= run.ranks[0] > 0 or cost[0] < run.step_ms
    if not rows.any():
        return
    top = int(np.where(rows, cost, 0).argmax())
    steps = late[top] > late[top].max() / 100
    yield Finding(
        "straggler",
        ranks_of(run, rows),
        run.per_step(max_over_ranks(late[rows])),
        f"{name_rank(run, top)} spent {late[top, steps].mean():,.1f} ms longer than its peers "
        f"outside the step, and they waited for it {name_steps(run, steps)}.",
        "Look at what only this rank does between two updates, such as loading, logging or its "
        "part of a rollout. `hotpath capture DIR audit` lists its file calls and host waits there.",
    )
