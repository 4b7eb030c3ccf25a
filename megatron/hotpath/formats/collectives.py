"""Summarises torch's flight recorder: how far a rank has got in its collectives and transfers.

A transfer is a point-to-point send or receive.
"""

import collections
import itertools
import re
from collections.abc import Mapping, Sequence

import msgspec

from megatron.hotpath.formats import frames

_PEER = re.compile(r"(?:send|recv) \d+(?:->|<-)(\d+)")
_NEAR = 4  # how many calls around the first unfinished one are compared with earlier steps
# Collectives whose tensor sizes may differ between ranks, and between steps.
_UNEVEN = ("all_to_all", "alltoall", "gather", "scatter", "coalesced")


class _Frame(msgspec.Struct):
    name: str = ""
    filename: str = ""
    line: int = 0


class Entry(msgspec.Struct):
    """One call in a dump. The field names are the flight recorder's."""

    process_group: tuple[str, str]  # a name that is unique in the job, and a description
    profiling_name: str
    collective_seq_id: int = 0
    pg_id: int = -1
    is_p2p: bool = False
    input_sizes: list[list[int]] = []
    state: str = ""
    retired: bool | None = None
    time_created_ns: int = 0
    frames: list[_Frame] = []  # innermost first

    @property
    def name(self) -> str:
        return self.profiling_name.rpartition(":")[2]

    @property
    def pending(self) -> bool:
        return self.state != "completed" if self.retired is None else not self.retired

    @property
    def sizes(self) -> str:
        """The input sizes as text, or "" for a call whose ranks need not agree on them."""
        uneven = self.name.removeprefix("_").startswith(_UNEVEN) or self.name == "all_gather"
        return "" if uneven or self.is_p2p else " ".join(map(str, self.input_sizes))


class _Config(msgspec.Struct):
    desc: str = ""
    ranks: str = "[]"


class _Status(msgspec.Struct):
    last_enqueued_collective: int = -1


class Dump(msgspec.Struct):
    version: str
    entries: list[Entry] = []
    pg_config: dict[str, _Config] = {}
    pg_status: dict[str, _Status] = {}  # by `pg_id`, which each rank counts for itself


class PendingCall(msgspec.Struct, omit_defaults=True):
    """A collective or transfer that a rank has begun and not finished."""

    group: str
    name: str
    number: int | None = None  # its sequence number in the group; a transfer has none
    sizes: str = ""
    peer: int | None = None  # the global rank at the other end of a transfer
    started: bool = False  # whether the GPU has started it; known only with NCCL's timing on
    stack: list[str] = []


class Group(msgspec.Struct, omit_defaults=True):
    """How far a rank has got in one process group."""

    description: str  # Megatron's name for it, such as DATA_PARALLEL_GROUP
    collectives: int = 0  # how many the rank has begun
    last_begun: str = ""
    last_finished: str = ""
    latest: dict[int, str] = {}  # the kind and sizes of its last few collectives, by number


class RankCollectives(msgspec.Struct, omit_defaults=True):
    """How far a rank has got in all its process groups."""

    groups: dict[str, Group] = {}  # the rank's process groups, by name
    pending: list[PendingCall] = []  # begun and not finished, oldest first
    unusual: str = ""  # how the rank's latest calls differ from those of earlier steps
    newest_ns: int = 0  # when the rank began its latest call


def summarise(
    dump: Dump, members: Mapping[str, Sequence[int]], descriptions: Mapping[str, str]
) -> RankCollectives:
    """Summarise one rank's dump. `members` and `descriptions` are keyed by group name."""
    calls = RankCollectives({name: Group(text) for name, text in descriptions.items()}, [])
    for name, begun in _counts_without_entries(dump).items():
        calls.groups.setdefault(name, Group("")).collectives = begun
    entries = _with_batches_settled(dump.entries)
    calls.newest_ns = entries[-1].time_created_ns if entries else 0
    for entry in entries:
        name, description = entry.process_group
        group = calls.groups.setdefault(name, Group(description))
        label = entry.name if entry.is_p2p else f"{entry.name} #{entry.collective_seq_id}"
        group.collectives, group.last_begun = entry.collective_seq_id or group.collectives, label
        if not entry.is_p2p:
            group.latest[entry.collective_seq_id] = f"{entry.name} {entry.sizes}".strip()
            group.latest.pop(entry.collective_seq_id - _NEAR, None)
        if not entry.pending:
            group.last_finished = label
        elif not (entry.is_p2p and entry.name == "coalesced"):  # its parts have their own entries
            calls.pending.append(_pending_call(entry, members.get(name, ())))
    calls.unusual = _describe_unusual_call(entries)
    return calls


def _with_batches_settled(entries: Sequence[Entry]) -> list[Entry]:
    """Give the sends and receives of a batch the state of the `coalesced` entry that follows them.

    torch retires only that entry, and marks it as a collective, though it takes no number.
    """
    settled = list(entries)
    parts: dict[tuple[str, str], list[int]] = collections.defaultdict(list)
    for index, entry in enumerate(entries):
        if entry.is_p2p and entry.name != "coalesced":
            if entry.pending:
                parts[entry.process_group].append(index)
        elif (batch := parts.pop(entry.process_group, None)) and entry.name == "coalesced":
            for each in (*batch, index):
                settled[each] = msgspec.structs.replace(
                    entries[each], is_p2p=True, state=entry.state, retired=entry.retired
                )
    return settled


def _pending_call(entry: Entry, members: Sequence[int]) -> PendingCall:
    stack = [frames.frame(f.filename, f.line, f.name) for f in reversed(entry.frames)]
    call = PendingCall(entry.process_group[0], entry.name, sizes=entry.sizes, stack=stack)
    call.started = entry.state == "started"
    if not entry.is_p2p:
        call.number = entry.collective_seq_id
    elif peer := _PEER.fullmatch(entry.name):
        call.name = entry.name[:4]
        call.peer = members[int(peer[1])] if int(peer[1]) < len(members) else None
    return call


def _counts_without_entries(dump: Dump) -> dict[str, int]:
    """Return how many collectives the rank has begun in each group, from the dump's `pg_status`.

    A dump may hold only unfinished calls, so its entries do not cover every group. `pg_status` is
    keyed by id and not by name, but both rise in the order in which the groups were created. If the
    entries contradict that pairing, the result is empty.
    """
    names, ids = dump.pg_config, dump.pg_status
    if len(names) != len(ids) or not all(key.isdecimal() for key in (*names, *ids)):
        return {}
    id_of = dict(zip(sorted(names, key=int), sorted(ids, key=int), strict=True))
    if any(id_of.get(entry.process_group[0]) != str(entry.pg_id) for entry in dump.entries):
        return {}
    return {name: max(0, ids[key].last_enqueued_collective) for name, key in id_of.items()}


def _describe_unusual_call(entries: Sequence[Entry]) -> str:
    """Describe the first of the latest calls that differs from earlier steps, or return "".

    Steps repeat the same calls, so a call is suspect if it has never followed the call before it.
    """

    def kind(entry: Entry) -> tuple[tuple[str, str], str, str]:
        return entry.process_group, entry.name, entry.sizes

    def describe(entry: Entry) -> str:
        sizes = f" of {entry.sizes}" if entry.sizes else ""
        return f"{entry.name}{sizes} in {entry.process_group[1]}"

    first = next((index for index, entry in enumerate(entries) if entry.pending), len(entries))
    start = max(0, first - _NEAR)
    followers = collections.defaultdict(list)
    for before, after in itertools.pairwise(entries[: start + 1]):
        followers[kind(before)].append(after)
    for before, call in itertools.pairwise(entries[start : first + _NEAR]):
        usual = followers[kind(before)]
        if len(usual) > 1 and kind(call) not in map(kind, usual):
            return f"it called {describe(call)} where it used to call {describe(usual[-1])}"
    return ""
