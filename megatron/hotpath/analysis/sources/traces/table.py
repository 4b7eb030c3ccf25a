"""A trace in memory: 28 bytes for each event with a duration, and every name once."""

import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from megatron.hotpath.analysis.sources.traces.event_json import Event
from megatron.hotpath.analysis.sources.traces.intervals import Rows
from megatron.hotpath.analysis.sources.traces.names import Kind, classify, tidy
from megatron.hotpath.analysis.sources.traces.reader import BadTraceError, Reader, TraceBytes
from megatron.hotpath.base.text import counted

# Times are microseconds from the first event: added to a Unix time, a duration loses its decimals.
# `link` is the correlation id of a launch or a device event, the number of an operator's own
# call stack, or NO_LINK.
ROW = np.dtype([("start", "f8"), ("end", "f8"), ("name", "i4"), ("thread", "i4"), ("link", "i4")])
NO_LINK = -1

_MAX_CACHED = 100_000  # bounds the cache, since names that hold an address may never repeat
_MAX_DURATION_US = 7 * 86_400e6  # a longer duration comes from a clock that wrapped
_BLOCKS_MERGED = 256  # fewer, larger arrays make each later pass cheaper
IGNORED = -1


class Extent(NamedTuple):
    start: float
    end: float


@dataclass
class Trace:
    blocks: list[Rows]
    names: list[str]
    kinds: NDArray[np.int64]  # the `Kind` bits of each name
    threads: list[tuple[Any, Any]]  # pid, tid
    call_stacks: list[str]
    job: dict[str, Any]
    warnings: list[str]
    groups: dict[int, str] = field(default_factory=dict)  # each collective's process group, by link
    cut: bool = False
    shows_files: bool = False
    steps_before: int = 0  # the steps in earlier parts, if a capture is read in parts

    def select(self, kind: Kind) -> Rows:
        """Return the events that have any bit of `kind`, ordered by start."""
        rows = np.concatenate([np.empty(0, ROW), *self.scan(kind)])
        return rows.take(np.argsort(rows["start"], kind="stable"))

    def scan(self, kind: Kind) -> Iterator[Rows]:
        """Yield the events that have any bit of `kind`, one unsorted block at a time."""
        wanted = self.kinds & kind.value != 0
        if wanted.any():
            yield from (block.compress(wanted[block["name"]]) for block in self.blocks)

    def are(self, rows: Rows, kind: Kind) -> NDArray[np.bool_]:
        return self.kinds[rows["name"]] & kind.value != 0

    def has(self, kind: Kind) -> bool:
        return bool((self.kinds & kind.value).any())

    @cached_property
    def block_extents(self) -> list[Extent]:
        return [Extent(block["start"].min(), block["end"].max()) for block in self.blocks]

    @property
    def extent(self) -> Extent:
        starts, ends = zip(*self.block_extents, strict=True)
        return Extent(min(starts), max(ends))


def load(path: Path, on_progress: Callable[[int], None] = lambda _: None) -> Trace:
    """Read a PyTorch trace file. `on_progress` gets the number of bytes read so far."""
    builder = _Builder()
    with path.open("rb") as file:
        source = TraceBytes(file, on_progress)
        reader = Reader(source)
        for events in reader.blocks():
            builder.add(events)
            if not builder.saw_an_event and (events or reader.skipped + reader.closed > 1):
                raise BadTraceError("is not a profiler trace: its list does not hold trace events")
    blocks = builder.finish()
    if not blocks:
        cut = "" if reader.closed else "is cut short and "
        raise BadTraceError(f"{cut}holds no timed events")
    cut_short = source.damage or ("" if reader.closed else "cut short")
    notes = {
        f"the file is {cut_short}; figures cover the events before that point": cut_short,
        f"repaired {counted(reader.mended, 'event')} of invalid JSON": reader.mended,
        f"skipped {counted(reader.skipped, 'event')} that could not be read": reader.skipped,
        f"skipped {counted(builder.untimed, 'event')} with no usable time": builder.untimed,
        "a second trace follows in the same file, and was not read": reader.another_trace_follows,
    }
    kinds = np.array(builder.names.kinds, np.int64)
    return Trace(
        blocks,
        builder.names.texts,
        kinds,
        list(builder.threads),
        list(builder.call_stacks),
        reader.job,
        [note for note, applies in notes.items() if applies],
        builder.groups,
        cut=bool(cut_short),
        shows_files=bool((kinds & Kind.PYTHON.value).any()),
    )


class Memo(dict[Any, int]):
    """A cache that computes missing keys. Looking up a cached key through `map` runs no Python."""

    def __init__(self, compute: Callable[[Any], int]) -> None:
        self._compute = compute

    def __missing__(self, key: Hashable) -> int:
        if len(self) > _MAX_CACHED:
            self.clear()
        self[key] = value = self._compute(key)
        return value

    def column(self, events: list[Event], *fields: str) -> NDArray[np.int32]:
        numbers = map(self.__getitem__, map(attrgetter(*fields), events))
        return np.fromiter(numbers, np.int32, len(events))


class Names:
    def __init__(self) -> None:
        self.texts: list[str] = []
        self.kinds: list[int] = []
        self._numbers: dict[tuple[str, str], int] = {}

    def number(self, key: tuple[str | None, str | None]) -> int:
        """Return the number for a category and a name, or IGNORED."""
        category, name = key[0] or "", tidy(key[1] or "")
        if (name, category) not in self._numbers:
            if not (kind := classify(category, name)):
                return IGNORED
            self._numbers[name, category] = len(self.kinds)
            self.texts.append(name)
            self.kinds.append(int(kind))
        return self._numbers[name, category]


class _Builder:
    def __init__(self) -> None:
        self.names = Names()
        self.groups: dict[int, str] = {}
        self.threads: dict[tuple[str, str], int] = {}
        self.call_stacks: dict[str, int] = {}
        self.untimed = 0
        self.saw_an_event = False
        self._name_numbers = Memo(self.names.number)
        self._thread_numbers = Memo(self._number_thread)
        self._origin = 0.0
        self._blocks: list[Rows] = []
        self._recent: list[Rows] = []
        self._at_zero: list[Rows] = []
        self._open: dict[tuple[Any, Any], list[Event]] = {}

    def add(self, events: list[Event]) -> None:
        types = {event.ph for event in events}
        self.saw_an_event |= any(types)
        paired = list(self._pair_up(events)) if types & {"B", "E"} else []
        events = [event for event in events if event.ph == "X"] + paired
        names = self._name_numbers.column(events, "cat", "name")
        start = np.array([event.ts for event in events], np.float64)
        duration = np.array([event.dur for event in events], np.float64)
        timed = (np.abs(start) < 1e19) & (duration >= 0) & (duration < _MAX_DURATION_US)
        wanted = names != IGNORED
        self.untimed += int((wanted & ~timed).sum())
        timed &= wanted
        at_zero = timed & (start == 0)
        timed &= ~at_zero
        if not self._origin and timed.any():
            self._origin = start[timed][0]

        rows = np.empty(len(events), ROW)
        rows["start"] = np.where(timed, start - self._origin, 0)
        rows["end"] = rows["start"] + duration
        rows["name"] = names
        rows["thread"] = self._thread_numbers.column(events, "pid", "tid")
        rows["link"] = self._links(events)
        self._note_groups(events)
        if at_zero.any():
            self._at_zero.append(rows.compress(at_zero))
        self._recent.append(rows.compress(timed))
        if len(self._recent) >= _BLOCKS_MERGED:
            self._merge_recent()

    def finish(self) -> list[Rows]:
        self._merge_recent()
        self.untimed += sum(map(len, self._open.values()))
        at_zero = np.concatenate([np.empty(0, ROW), *self._at_zero])
        if len(at_zero) and self._blocks:
            # A time of 0 is real in a trace that starts near 0. In a trace that starts much later,
            # it means that the profiler lost the time.
            first = min(block["start"].min() for block in self._blocks)
            length = max(block["end"].max() for block in self._blocks) - first
            if first + self._origin - np.median(at_zero["end"]) > max(10 * length, 1e5):
                self.untimed += len(at_zero)
                return self._blocks
        at_zero["start"] -= self._origin
        at_zero["end"] -= self._origin
        return [*self._blocks, at_zero] if len(at_zero) else self._blocks

    def _merge_recent(self) -> None:
        if any(map(len, self._recent)):
            self._blocks.append(np.concatenate(self._recent))
        self._recent = []

    def _links(self, events: list[Event]) -> list[int]:
        stacks = self.call_stacks
        return [
            NO_LINK
            if (args := event.args) is None
            else args.correlation & 0x7FFFFFFF
            if args.correlation is not None
            else stacks.setdefault(args.call_stack, len(stacks))
            if type(args.call_stack) is str
            else NO_LINK
            for event in events
        ]

    def _note_groups(self, events: list[Event]) -> None:
        for event in events:
            if (args := event.args) and args.group and args.correlation is not None:
                self.groups[args.correlation & 0x7FFFFFFF] = sys.intern(str(args.group))

    def _pair_up(self, events: list[Event]) -> Iterator[Event]:
        for event in (event for event in events if event.ph in ("B", "E")):
            begun = self._open.setdefault((event.pid, event.tid), [])
            if event.ph == "B":
                begun.append(event)
            elif begun and (begin := begun.pop()).ts is not None and event.ts is not None:
                yield replace(begin, ph="X", dur=event.ts - begin.ts)
            else:
                self.untimed += 1

    def _number_thread(self, key: tuple[Any, Any]) -> int:
        # Old profilers write one thread's id as a number here and as a string there.
        return self.threads.setdefault((str(key[0]), str(key[1])), len(self.threads))
