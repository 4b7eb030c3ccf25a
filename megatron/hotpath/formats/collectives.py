"""Where one rank stands in its collectives and transfers, from torch's flight recorder."""

import collections
import itertools
import re
from collections.abc import Mapping, Sequence

import msgspec

from megatron.hotpath.formats import frames

_PEER = re.compile(r"(?:send|recv) \d+(?:->|<-)(\d+)")
_NEAR = 4  # calls around the first unfinished one, in which to look for a break with habit
# Their tensors may differ between ranks, and between steps.
_UNEVEN = ("all_to_all", "alltoall", "gather", "scatter", "coalesced")


class _Frame(msgspec.Struct):
    name: str = ""
    filename: str = ""
    line: int = 0


class Entry(msgspec.Struct):
    """One call, under the recorder's own names."""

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
        """Empty where ranks need not agree on them."""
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


class Call(msgspec.Struct, omit_defaults=True):
    group: str
    name: str
    number: int | None = None  # its place among the group's collectives; a transfer has none
    sizes: str = ""
    peer: int | None = None  # the other end of a transfer, as a rank of the job
    started: bool = False  # on the GPU. Known only with TORCH_NCCL_ENABLE_TIMING=1
    stack: list[str] = []


class Group(msgspec.Struct, omit_defaults=True):
    description: str  # Megatron's name for it, such as DATA_PARALLEL_GROUP
    collectives: int = 0  # begun so far
    last_begun: str = ""
    last_finished: str = ""
    latest: dict[int, str] = {}  # the kind and sizes of its last few collectives, by number


class Calls(msgspec.Struct, omit_defaults=True):
    groups: dict[str, Group] = {}  # those that the rank belongs to, by name
    pending: list[Call] = []  # begun and not finished, oldest first
    unusual: str = ""  # how its latest calls differ from what it did before


def summarise(
    dump: Dump, members: Mapping[str, Sequence[int]], descriptions: Mapping[str, str]
) -> Calls:
    calls = Calls({name: Group(text) for name, text in descriptions.items()}, [])
    for name, begun in _counts_without_entries(dump).items():
        calls.groups.setdefault(name, Group("")).collectives = begun
    for entry in dump.entries:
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
            calls.pending.append(_call(entry, members.get(name, ())))
    calls.unusual = _unusual(dump.entries)
    return calls


def _call(entry: Entry, members: Sequence[int]) -> Call:
    stack = [frames.frame(f.filename, f.line, f.name) for f in reversed(entry.frames)]
    call = Call(entry.process_group[0], entry.name, sizes=entry.sizes, stack=stack)
    call.started = entry.state == "started"
    if not entry.is_p2p:
        call.number = entry.collective_seq_id
    elif peer := _PEER.fullmatch(entry.name):
        call.name = entry.name[:4]
        call.peer = members[int(peer[1])] if int(peer[1]) < len(members) else None
    return call


def _counts_without_entries(dump: Dump) -> dict[str, int]:
    """A dump may hold only unfinished calls. Its ids and its names both rise with a group's age."""
    names, ids = dump.pg_config, dump.pg_status
    if len(names) != len(ids) or not all(key.isdecimal() for key in (*names, *ids)):
        return {}
    id_of = dict(zip(sorted(names, key=int), sorted(ids, key=int), strict=True))
    if any(id_of.get(entry.process_group[0]) != str(entry.pg_id) for entry in dump.entries):
        return {}
    return {name: max(0, ids[key].last_enqueued_collective) for name, key in id_of.items()}


def _unusual(entries: Sequence[Entry]) -> str:
    """Steps repeat. So a call is suspect if it has never followed the one before it."""

    def kind(entry: Entry) -> tuple[tuple[str, str], str, str]:
        return entry.process_group, entry.name, entry.sizes

    def said(entry: Entry) -> str:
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
            return f"it called {said(call)} where it used to call {said(usual[-1])}"
    return ""
