"""From who waits for whom, to the ranks that wait for nobody."""

import collections
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats.collectives import Call, Calls
from megatron.hotpath.formats.pulse import Stream


class Standing(NamedTuple):
    """What is known of one rank. A flight recorder's dump has only `calls`."""

    calls: Calls | None
    waiting: bool | None = None  # its host, by its stack
    stream: Stream | None = None
    stage: int = 0


@dataclass
class Blame:
    ranks: set[int]  # empty if it cannot be told
    evidence: str
    certain: bool = False  # others wait for them, so this is not merely slow
    collectives: dict[int, str] = field(default_factory=dict)  # what each is awaited in, or is in
    stacks: dict[int, list[str]] = field(default_factory=dict)  # if not where it is now


class _Waits:
    def __init__(self, calls: Mapping[int, Calls]) -> None:
        self.calls = calls
        self.members: dict[str, list[int]] = collections.defaultdict(list)
        self.begun: dict[tuple[str, int], dict[int, Call]] = collections.defaultdict(dict)
        for rank, own in calls.items():
            for name in own.groups:
                self.members[name].append(rank)
            for call in own.pending:
                if call.number is not None:
                    self.begun[call.group, call.number][rank] = call

        self.awaited: dict[int, str] = {}  # by whom and in what, for the first call that lacks it
        self.in_collective: dict[int, str] = {}
        self.held_up: set[int] = set()  # in a collective that another rank has not begun
        for (group, number), present in sorted(self.begun.items(), key=lambda item: item[0][1]):
            absent = [r for r in self.members[group] if calls[r].groups[group].collectives < number]
            if absent:
                self.held_up.update(present)
                text = self._waiting(present, self.name(*next(iter(present.items()))))
                for rank in absent:
                    self.in_collective.setdefault(rank, text)
        self.awaited.update(self.in_collective)
        for rank, own in calls.items():
            for call in own.pending:
                if (
                    call.peer is not None
                    and call.peer in calls
                    and not self._answers(call.peer, rank, call)
                ):
                    self.awaited.setdefault(call.peer, self._waiting([rank], self.name(rank, call)))

    def name(self, rank: int, call: Call) -> str:
        group = self.calls[rank].groups.get(call.group)
        where = group.description if group and group.description else f"group {call.group}"
        which = f" #{call.number}" if call.number is not None else ""
        peer = "" if call.peer is None else f" with rank {call.peer}"
        return f"{call.name}{which}{peer} of {where}"

    def _answers(self, peer: int, rank: int, call: Call) -> bool:
        others = self.calls[peer].pending
        return any(c.peer == rank and c.group == call.group and c.name != call.name for c in others)

    @staticmethod
    def _waiting(ranks: Iterable[int], name: str) -> str:
        return f"awaited by {name_numbers('rank', ranks)} in {name}"


def blame(ranks: Mapping[int, Standing], absent: set[int], unknown: set[int]) -> Blame:
    """`absent` ranks have gone silent. Of `unknown` ones there is no file, for whatever reason."""
    waits = _Waits({rank: own.calls for rank, own in ranks.items() if own.calls})
    rules: list[Callable[[Mapping[int, Standing], _Waits], Blame | None]] = [
        _awaited_and_free,
        _mismatched,
        _awaited_and_blocked,
        _stuck_stream,
        _not_waiting,
    ]
    if absent:  # they explain every wait, but another rank may be stuck as well
        found = _awaited_and_free(ranks, waits) or Blame(set(), "")
        first = next(((r, own.pending[0]) for r, own in waits.calls.items() if own.pending), None)
        said = f"Rank {first[0]} waits in {waits.name(*first)}." if first else ""
        return Blame(absent | found.ranks, found.evidence or said, True, found.collectives)
    for rule in rules:
        if rule is _awaited_and_blocked and unknown and not waits.in_collective:
            continue  # a transfer may be waiting for a rank that we know nothing of
        if answer := rule(ranks, waits):
            return answer
    if unknown:
        who = name_numbers("rank", unknown)
        return Blame(
            set(), f"Cannot tell which rank: there is nothing from {who}. Look there first."
        )
    if not waits.calls:
        return Blame(
            set(), "Cannot tell which rank: all wait, and the flight recorder has nothing."
        )
    return Blame(
        set(),
        "Cannot tell which rank: every rank has begun every collective that another waits in. "
        "Suspect the network or a GPU; TORCH_NCCL_ENABLE_TIMING=1 would show more.",
    )


def _awaited(culprits: set[int], waits: _Waits, more: str = "") -> Blame:
    first = min(culprits)
    evidence = f"Rank {first} is {waits.awaited[first]}{more or ', which it has not begun'}."
    return Blame(culprits, evidence, True, {rank: waits.awaited[rank] for rank in culprits})


def _awaited_and_free(ranks: Mapping[int, Standing], waits: _Waits) -> Blame | None:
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
    return _awaited(free, waits) if free else None


def _mismatched(ranks: Mapping[int, Standing], waits: _Waits) -> Blame | None:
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
        # The recorder keeps stacks for us only of unfinished calls, so it may be another rank's.
        stacks = {rank: present.get(rank, present[min(present)]).stack for rank in odd}
        if borrowed := odd - present.keys():
            evidence += (
                f" For rank {min(borrowed)}, the line is where rank {min(present)} called it."
            )
        return Blame(odd, evidence, True, dict.fromkeys(odd, f"differs in {name}"), stacks)
    return None


def _awaited_and_blocked(ranks: Mapping[int, Standing], waits: _Waits) -> Blame | None:
    """Every rank that is awaited is waiting too."""
    if not waits.awaited:
        return None
    unusual = {rank for rank in waits.awaited if waits.calls[rank].unusual}
    if unusual and unusual < waits.awaited.keys():
        return _awaited(unusual, waits, f", but {waits.calls[min(unusual)].unusual}")
    if behind := waits.in_collective.keys() - waits.held_up:
        return _awaited(behind, waits)
    circle = _awaited(set(waits.awaited), waits, ", and waits in another call itself")
    circle.evidence += " These ranks wait for each other; cannot tell which is wrong."
    return circle


def _stuck_stream(ranks: Mapping[int, Standing], waits: _Waits) -> Blame | None:
    """Every host has launched everything, so the GPU that is furthest behind is at fault."""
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


def _not_waiting(ranks: Mapping[int, Standing], waits: _Waits) -> Blame | None:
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
