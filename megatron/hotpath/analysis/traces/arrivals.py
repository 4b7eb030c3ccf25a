"""Who arrives late at the collectives.

A collective ends on all its ranks together, so the rank that came last spends the least time in
it. Only durations are compared, never the clocks of two hosts.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from megatron.hotpath.analysis.sources.traces.intervals import Times
from megatron.hotpath.analysis.sources.traces.model import Collectives, RankSummary

_END_SLACK_US = 50.0


@dataclass(frozen=True)
class StepLateness:
    """One rank in one step, against the ranks that ran the same collectives."""

    step: int
    collectives: int
    last_at: int
    in_comm_us: float  # not hidden behind compute
    late_us: float  # how much longer the typical peer spent there; negative for an early rank
    confirmed_us: float  # the same, counted in the single collectives that ended together
    peers: int


@dataclass
class Arrivals:
    rank: int
    steps: list[StepLateness] = field(default_factory=list)

    @property
    def judged(self) -> list[StepLateness]:
        """Ranks start their profilers at different times, which in step one looks like lateness."""
        return self.steps[1:] or self.steps


def compare_arrivals(summaries: Sequence[RankSummary]) -> tuple[list[Arrivals], list[str]]:
    """Arrivals of each rank that has peers, and warnings."""
    peers: dict[tuple[int, object], dict[int, Collectives]] = defaultdict(dict)
    for summary in summaries:
        for step in summary.steps:
            if step.collectives:
                group = peers[step.number, step.collectives.counts]
                if summary.rank in group:
                    return [], ["a rank has the same step twice, so arrivals were not compared"]
                group[summary.rank] = step.collectives
    by_rank: dict[int, Arrivals] = {}
    for (number, _), group in sorted(peers.items(), key=lambda item: item[0][0]):
        if len(group) > 1:
            for rank, lateness in zip(group, _compare(number, list(group.values())), strict=True):
                by_rank.setdefault(rank, Arrivals(rank)).steps.append(lateness)
    if not by_rank and len({rank for group in peers.values() for rank in group}) > 1:
        return [], ["no two ranks ran the same collectives, so arrivals were not compared"]
    return [by_rank[rank] for rank in sorted(by_rank)], []


def _typical_peer(values: Times) -> Times:
    """For each rank, which is a row, the median of the other ranks."""
    ordered = np.sort(values, axis=0)
    middle = len(values) // 2
    return np.where(values < ordered[middle], ordered[middle], ordered[middle - 1])


def _compare(step: int, group: list[Collectives]) -> list[StepLateness]:
    end = np.array([member.end for member in group])  # a row per rank, a column per collective
    duration = end - np.array([member.start for member in group])
    exposed = np.array([member.exposed_us for member in group])
    lead = _typical_peer(duration) - duration

    # Take out each clock's offset. Ends that still differ were not one collective, or not one
    # that waits for everybody, and prove nothing.
    end = end - np.median(end - end[0], axis=1, keepdims=True)
    together = np.abs(end - np.median(end, axis=0)) <= 0.15 * np.abs(lead) + _END_SLACK_US
    last = (duration == duration.min(axis=0)) & (lead > 0) & together
    late = _typical_peer(exposed) - exposed
    return [
        StepLateness(
            step=step,
            collectives=end.shape[1],
            last_at=int(last[i].sum()),
            in_comm_us=float(exposed[i]),
            late_us=float(late[i]),
            confirmed_us=float(lead[i] @ together[i]),
            peers=len(group) - 1,
        )
        for i in range(len(group))
    ]
