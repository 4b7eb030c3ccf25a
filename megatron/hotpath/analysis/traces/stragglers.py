"""The finding that needs several ranks: which of them holds the others up."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from megatron.hotpath.analysis.findings import Cause, Finding
from megatron.hotpath.analysis.sources.traces.model import RankSummary
from megatron.hotpath.analysis.traces.arrivals import Arrivals, StepLateness
from megatron.hotpath.base.text import name_numbers

LATE_SHARE = 0.10  # of a step
STEADILY_LATE_SHARE = 0.05  # in every one of at least three steps
_NEARLY_AS_LATE = 0.75

_ADVICE: dict[Cause, str] = {
    "straggler": (
        "Look at the late rank, not at those that wait: its other findings, its GPU gaps, and its "
        "busy time against its peers'. If it is only slower, check its GPU's clocks and its host."
    ),
    "stage_imbalance": (
        "Move layers off the late ranks' pipeline stage (--decoder-first-pipeline-num-layers, "
        "--decoder-last-pipeline-num-layers)."
    ),
}


@dataclass(frozen=True)
class Straggler:
    finding: Finding
    late_us: float  # a step
    in_comm_us: float  # a step: what the collectives take a rank that waits for nobody


def find_straggler(
    summaries: Sequence[RankSummary], arrivals: Sequence[Arrivals]
) -> Straggler | None:
    by_rank = {summary.rank: summary for summary in summaries}
    late: dict[int, list[StepLateness]] = {}
    for rank in arrivals:
        steps = rank.judged
        summary = by_rank[rank.rank]
        if _is_late(steps, summary.steps_us / len(summary.steps)):
            late[rank.rank] = steps
    if not late:
        return None
    lost = {rank: fmean(step.late_us for step in steps) for rank, steps in late.items()}
    worst = max(lost, key=lost.__getitem__)
    ranks = sorted(rank for rank in lost if lost[rank] >= _NEARLY_AS_LATE * lost[worst])
    steps, summary = late[worst], by_rank[worst]

    half_of_them = 2 * len(ranks) > steps[0].peers
    cause: Cause = "stage_imbalance" if summary.pipelined and half_of_them else "straggler"
    evidence = (
        f"Rank {worst} came last to {sum(step.last_at for step in steps)} of "
        f"{sum(step.collectives for step in steps)} collectives"
    )
    if summary.has_steps:
        evidence += f" in {name_numbers('step', (step.step for step in steps))}"
    own = fmean(step.in_comm_us for step in steps)
    evidence += (
        f". It spent {own / 1e3:,.2f} ms{' a step' * summary.has_steps} in them, and its typical "
        f"peer {(own + lost[worst]) / 1e3:,.2f} ms."
    )
    if steps[0].step == summary.steps[0].number:
        evidence += (
            " With only the first step to go by, a profiler that started late looks the same: "
            "record three steps or more to be sure."
        )
    ms_per_step = lost[worst] / 1e3 if summary.has_steps else None
    return Straggler(Finding(cause, ranks, ms_per_step, evidence, _ADVICE[cause]), lost[worst], own)


def _is_late(steps: Sequence[StepLateness], step_us: float) -> bool:
    late = fmean(step.late_us for step in steps)
    if fmean(step.confirmed_us for step in steps) < late / 2:
        return False
    # On a noisy machine the ranks take turns to be late.
    early = fmean(max(0.0, -step.late_us) for step in steps)
    if late < 3 * early:
        return False
    steady = len(steps) >= 3 and min(s.late_us for s in steps) >= STEADILY_LATE_SHARE * step_us
    return steady or late >= LATE_SHARE * step_us
