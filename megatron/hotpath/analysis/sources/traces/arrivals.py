"""Matches each collective across the ranks of its group, to tell its true length from waiting.

A collective ends on all its ranks together, so the rank that came last spends the least time in
it. Only durations are compared, never the clocks of two hosts.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from megatron.hotpath.analysis.sources.traces.intervals import Rows, Times
from megatron.hotpath.analysis.sources.traces.summary import RankSummary
from megatron.hotpath.formats.record import Start

_END_SLACK_US = 50.0


@dataclass
class StepLateness:
    """One rank's collectives in one step. Only time that no computation hid is counted."""

    step: int
    collectives: int = 0
    last_at: int = 0  # the number of collectives at which this rank arrived last
    in_comm_us: float = 0.0
    late_us: float = 0.0  # how much longer the median peer spent in them; negative if early
    for_peers_us: float = 0.0  # spent waiting for another rank to arrive
    lingering_us: float = 0.0  # spent in collectives after a peer had left them


@dataclass
class Arrivals:
    rank: int
    steps: list[StepLateness] = field(default_factory=list)

    @property
    def judged(self) -> list[StepLateness]:
        """The steps after the first, or the only step.

        Ranks start their profilers at different times, which in the first step looks like lateness.
        """
        return self.steps[1:] or self.steps


def compare_arrivals(summaries: Sequence[RankSummary], starts: Sequence[Start]) -> list[Arrivals]:
    """Return the arrivals of each rank that has peers.

    Where a trace does not name a collective's group, the peers are the ranks of the same stage.
    """
    by_step: dict[int, dict[tuple[object, ...], dict[int, Rows]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for summary, start in zip(summaries, starts, strict=True):
        for step in summary.steps:
            if (found := step.collectives) is None:
                continue
            parts = np.split(found.rows, np.cumsum([count for *_, count in found.channels])[:-1])
            for (group, name, _), rows in zip(found.channels, parts, strict=True):
                if len(rows := rows.compress(~rows["transfer"]) if start.stages > 1 else rows):
                    by_step[step.number][group or start.stage, name, len(rows)][start.rank] = rows
    by_rank: dict[int, Arrivals] = {}
    for number, channels in sorted(by_step.items()):
        # Compare channels with the same members together, because it takes many collectives to
        # estimate the offset between the ranks' clocks.
        groups: dict[tuple[int, ...], list[list[Rows]]] = defaultdict(list)
        guessed: set[tuple[int, ...]] = set()  # matched by their stage, not by a group's name
        for (matched_by, *_), members in channels.items():
            if len(members) > 1:
                groups[tuple(members)].append(list(members.values()))
                if not isinstance(matched_by, str):
                    guessed.add(tuple(members))
        late = {rank: StepLateness(number) for ranks in groups for rank in ranks}
        for ranks, group_parts in groups.items():
            _compare(
                np.concatenate([np.stack(each) for each in group_parts], axis=1),
                [late[r] for r in ranks],
                guessed=ranks in guessed,
            )
        for rank, lateness in late.items():
            by_rank.setdefault(rank, Arrivals(rank)).steps.append(lateness)
    return [by_rank[rank] for rank in sorted(by_rank)]


def _median_of_peers(values: Times) -> Times:
    """Return, for each rank's row, the median of the other ranks' rows."""
    ordered = np.sort(values, axis=0)
    middle = len(values) // 2
    return np.where(values < ordered[middle], ordered[middle], ordered[middle - 1])


def _ends_by_one_clock(rows: Rows, *, guessed: bool) -> Times:
    """Return the collectives' ends without the offsets of the ranks' clocks.

    An offset is the median difference between two ranks' ends. But if the members were `guessed`,
    most collectives may be of smaller groups, as the loss's are. Those fall behind with a slow
    rank, and the wait for that rank would look like its peers' own time. The step's last collective
    follows the gradients' reduction, so it gives the offsets if it explains more of the waiting.
    """
    apart, duration = rows["end"] - rows["end"][0], rows["end"] - rows["start"]
    offsets = [np.median(apart, axis=1, keepdims=True)]
    if guessed:
        offsets.append(apart[:, [rows["end"][0].argmax()]])

    def not_waiting_us(end: Times) -> float:
        return float(np.minimum(rows["exposed"], _since_all_came(end, duration)).sum())

    return min((rows["end"] - offset for offset in offsets), key=not_waiting_us)


def _since_all_came(end: Times, duration: Times) -> Times:
    """Return each rank's time in each collective after the last rank had arrived."""
    return np.clip(end - (end - duration).max(axis=0), duration.min(axis=0), duration)


def _compare(rows: Rows, members: list[StepLateness], *, guessed: bool) -> None:
    """Add to each member its lateness at these collectives.

    `rows` has a row for each member, and a column for each collective.
    """
    duration, exposed = rows["end"] - rows["start"], rows["exposed"]
    shortest, lead = duration.min(axis=0), _median_of_peers(duration) - duration
    # Events whose ends differ were not the same collective, or it was a collective that does not
    # wait for every rank.
    end = _ends_by_one_clock(rows, guessed=guessed)
    together = np.abs(end - np.median(end, axis=0)) <= 0.15 * np.abs(lead) + _END_SLACK_US
    last = (duration == shortest) & (lead > 0) & together
    since_all_came = _since_all_came(end, duration)
    if len(members) > 2 and together.all(axis=0).mean() < 0.5:
        # These may be several groups that the trace does not name, so the offsets are unknown.
        since_all_came = shortest
    for_peers = (exposed - since_all_came).clip(0)
    lingering = (exposed - for_peers - shortest).clip(0)
    in_comm = exposed.sum(axis=1)
    for i, (member, late) in enumerate(
        zip(members, _median_of_peers(in_comm) - in_comm, strict=True)
    ):
        member.collectives += rows.shape[1]
        member.last_at += int(last[i].sum())
        member.in_comm_us += float(in_comm[i])
        member.late_us += float(late)
        member.for_peers_us += float(for_peers[i].sum())
        member.lingering_us += float(lingering[i].sum())
