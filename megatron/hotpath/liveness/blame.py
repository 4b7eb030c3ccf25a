"""Finds the ranks that hold a job up, from which rank waits for which."""

import collections
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats.collectives import PendingCall, RankCollectives
from megatron.hotpath.formats.pulse import GpuPosition


class RankState(NamedTuple):
    """What is known of one rank. A flight recorder's dump has only `calls`."""

    calls: RankCollectives | None
    waiting: bool | None = None  # whether its stack shows a wait for other ranks or for the GPU
    stream: GpuPosition | None = None
    stage: int = 0
    moving: bool = False  # the rank may have begun more calls since `calls` was taken

    @property
    def waits_for_nothing(self) -> bool:
        """Whether the rank is known to wait neither for another rank nor for its GPU."""
        return self.waiting is False and not self.stream and not (self.calls and self.calls.pending)


@dataclass
class Blame:
    """The ranks that hold a job up, and the evidence for that."""

    ranks: set[int]  # empty if the evidence names no rank
    evidence: str
    certain: bool = False  # other ranks wait for these ranks, so the job is not merely slow
    # For each rank, the collective that it holds up.
    collectives: dict[int, str] = field(default_factory=dict)
    # For each rank, the stack of the faulty call, if the rank has moved on.
    stacks: dict[int, list[str]] = field(default_factory=dict)
    deadlock: bool = False  # the ranks provably wait for each other


class _WaitGraph:
    """Which ranks wait for which, from their unfinished collectives and transfers."""

    def __init__(self, calls: Mapping[int, RankCollectives]) -> None:
        self.calls = calls
        self.members: dict[str, list[int]] = collections.defaultdict(list)
        self.begun: dict[tuple[str, int], dict[int, PendingCall]] = collections.defaultdict(dict)
        for rank, own in calls.items():
            for name in own.groups:
                self.members[name].append(rank)
            for call in own.pending:
                if call.number is not None:
                    self.begun[call.group, call.number][rank] = call

        # For each awaited rank, who waits for it in the first call that it has not begun.
        self.awaited: dict[int, str] = {}
        self.in_collective: dict[int, str] = {}  # like `awaited`, but without transfers
        self.held_up: set[int] = set()  # ranks in a collective that another rank has not begun
        for (group, number), present in sorted(self.begun.items(), key=lambda item: item[0][1]):
            behind = [r for r in self.members[group] if calls[r].groups[group].collectives < number]
            if behind:
                self.held_up.update(present)
                text = self._awaited_by(present, self.name(*next(iter(present.items()))))
                for rank in behind:
                    self.in_collective.setdefault(rank, text)
        self.awaited.update(self.in_collective)
        # `held_up`, and ranks in a transfer that their peer has not begun.
        self.blocked = set(self.held_up)
        for rank, own in calls.items():
            for call in own.pending:
                if (
                    call.peer is not None
                    and call.peer in calls
                    and not self._has_matching_transfer(call.peer, rank, call)
                ):
                    self.blocked.add(rank)
                    self.awaited.setdefault(
                        call.peer, self._awaited_by([rank], self.name(rank, call))
                    )

    def name(self, rank: int, call: PendingCall) -> str:
        """Return a call's name for messages, such as `all_reduce #8 of default_pg`."""
        group = self.calls[rank].groups.get(call.group)
        where = group.description if group and group.description else f"group {call.group}"
        which = f" #{call.number}" if call.number is not None else ""
        peer = "" if call.peer is None else f" with rank {call.peer}"
        return f"{call.name}{which}{peer} of {where}"

    def _has_matching_transfer(self, peer: int, rank: int, call: PendingCall) -> bool:
        others = self.calls[peer].pending
        return any(c.peer == rank and c.group == call.group and c.name != call.name for c in others)

    @staticmethod
    def _awaited_by(ranks: Iterable[int], name: str) -> str:
        return f"awaited by {name_numbers('rank', ranks)} in {name}"


def blame(ranks: Mapping[int, RankState], silent: set[int], unknown: set[int]) -> Blame:
    """Return the ranks that hold the job up. The first rule that fits decides.

    `silent` ranks have stopped writing heartbeats. `unknown` ranks have no readable file.
    """
    waits = _WaitGraph({rank: own.calls for rank, own in ranks.items() if own.calls})
    rules: list[Callable[[Mapping[int, RankState], _WaitGraph], Blame | None]] = [
        _awaited_and_free,
        _mismatched,
        _awaited_and_blocked,
        _stuck_stream,
        _not_waiting,
    ]
    if silent:  # silent ranks explain every wait, but another rank may be stuck as well
        found = _awaited_and_free(ranks, waits) or Blame(set(), "")
        first = next(((r, own.pending[0]) for r, own in waits.calls.items() if own.pending), None)
        evidence = f"Rank {first[0]} waits in {waits.name(*first)}." if first else ""
        free = {rank for rank, own in ranks.items() if own.waits_for_nothing and own.calls}
        return Blame(
            silent | found.ranks | free, found.evidence or evidence, True, found.collectives
        )
    for rule in rules:
        if rule is _awaited_and_blocked and unknown and not waits.in_collective:
            continue  # a transfer may be waiting for a rank that we know nothing of
        if answer := rule(ranks, waits):
            all_wait = not unknown and all(r.waiting and not r.moving for r in ranks.values())
            answer.deadlock = all_wait and (rule is _mismatched or waits.blocked == ranks.keys())
            return answer
    if unknown:
        who = name_numbers("rank", unknown)
        return Blame(
            set(), f"Cannot tell which rank: there is nothing from {who}. Look there first."
        )
    if not waits.calls:
        return Blame(
            set(), "Cannot tell which rank: all wait, and we have nothing from the flight recorder."
        )
    return Blame(
        set(),
        "Cannot tell which rank: every rank has begun every collective that another waits in. "
        "Suspect the network or a GPU.",
    )


def _blame_awaited(culprits: set[int], waits: _WaitGraph, more: str = "") -> Blame:
    first = min(culprits)
    evidence = f"Rank {first} is {waits.awaited[first]}{more or ', which it has not begun'}."
    return Blame(culprits, evidence, True, {rank: waits.awaited[rank] for rank in culprits})


def _awaited_and_free(ranks: Mapping[int, RankState], waits: _WaitGraph) -> Blame | None:
    """Blame the ranks that others wait for, and that wait for nothing themselves."""
    free = {
        rank
        for rank in waits.awaited
        if not waits.calls[rank].pending
        or (
            ranks[rank].waiting is False
            and ranks[rank].stream is None
            and rank not in waits.held_up
        )
    }
    return _blame_awaited(free, waits) if free else None


def _mismatched(ranks: Mapping[int, RankState], waits: _WaitGraph) -> Blame | None:
    """Blame the ranks that called a collective with another kind or size than their peers.

    The side that differs from its own earlier steps is at fault, or else the minority.
    """
    for (group, number), present in waits.begun.items():
        kinds = collections.defaultdict(set)
        for rank in waits.members[group]:  # a rank that sent less may have finished its part
            if call := present.get(rank):
                kinds[f"{call.name} {call.sizes}".strip()].add(rank)
            elif kind := waits.calls[rank].groups[group].latest.get(number):
                kinds[kind].add(rank)
        if len(kinds) < 2:
            continue
        most, *rest = sides = sorted(kinds.values(), key=len, reverse=True)
        unusual = [side for side in sides if all(waits.calls[rank].unusual for rank in side)]
        odd = unusual[0] if len(unusual) == 1 else set()
        odd = odd or (set().union(*rest) if len(most) > len(rest[0]) else set())
        name = waits.name(*next(iter(present.items())))
        listed = "; ".join(
            f"{name_numbers('rank', who)} gave {kind}" for kind, who in kinds.items()
        )
        evidence = f"The ranks disagree on {name}: {listed}."
        if not odd:
            return Blame(set().union(*sides), f"{evidence} Cannot tell which is wrong.", True)
        # We have stacks only of unfinished calls, so this stack may be another rank's.
        stacks = {rank: present.get(rank, present[min(present)]).stack for rank in odd}
        if borrowed := odd - present.keys():
            evidence += (
                f" For rank {min(borrowed)}, the line is where rank {min(present)} called it."
            )
        return Blame(odd, evidence, True, dict.fromkeys(odd, f"differs in {name}"), stacks)
    return None


def _awaited_and_blocked(ranks: Mapping[int, RankState], waits: _WaitGraph) -> Blame | None:
    """Blame the rank that skipped or reordered a call, when every awaited rank is waiting too."""
    if not waits.awaited:
        return None
    unusual = {rank for rank in waits.awaited if waits.calls[rank].unusual}
    if unusual and unusual < waits.awaited.keys():
        return _blame_awaited(unusual, waits, f", but {waits.calls[min(unusual)].unusual}")
    if behind := waits.in_collective.keys() - waits.held_up:
        return _blame_awaited(behind, waits)
    circle = _blame_awaited(set(waits.awaited), waits, ", and waits in another call itself")
    circle.evidence += " These ranks wait for each other; cannot tell which is wrong."
    return circle


def _stuck_stream(ranks: Mapping[int, RankState], waits: _WaitGraph) -> Blame | None:
    """Blame the GPU that is furthest behind, when every host has launched all its calls."""
    for present in waits.begun.values():
        late = {rank for rank, call in present.items() if not call.started}
        if late < present.keys() and (
            late := {r for r in late if waits.calls[r].pending[0] is present[r]}
        ):
            name = waits.name(min(late), present[min(late)])
            evidence = f"Its GPU has not started {name}, and the others' have."
            return Blame(late, evidence, True, dict.fromkeys(late, f"has not started {name}"))

    streams = {rank: own.stream for rank, own in ranks.items() if own.stream}
    computing = {rank: stream for rank, stream in streams.items() if not stream.waiting}
    least: dict[int, int] = {}
    for rank, stream in computing.items():
        least[ranks[rank].stage] = min(stream.passes, least.get(ranks[rank].stage, stream.passes))
    stuck = {
        rank for rank, stream in computing.items() if stream.passes == least[ranks[rank].stage]
    }
    if not stuck or (len(stuck) == len(ranks) > 1):
        return None
    evidence = (
        f"Its host has run ahead, but its GPU has not finished {computing[min(stuck)].phase}."
    )
    if len(stuck) > 1:
        evidence += " If these ranks share a tensor or expert group, cannot tell which of them."
    return Blame(stuck, evidence, certain=len(ranks) > 1)


def _not_waiting(ranks: Mapping[int, RankState], waits: _WaitGraph) -> Blame | None:
    """Blame the ranks whose stacks show no wait. This needs no flight recorder."""
    free = {
        rank
        for rank, own in ranks.items()
        if own.waiting is False and not (own.calls and own.calls.pending)
    }
    if not free:
        return None
    if others := ranks.keys() - free:
        return Blame(
            free, f"It waits for no other rank, unlike {name_numbers('rank', others)}.", True
        )
    return Blame(free, "No rank is waiting for another.")
