"""Reads one rank's record, and skips the lines that are damaged."""

import codecs
import operator
import struct
from array import array
from collections import deque
from collections.abc import Container, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from megatron.hotpath.analysis.grids import Numbers
from megatron.hotpath.analysis.sources.records.notes import Notes
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.redaction import without_credentials
from megatron.hotpath.formats.phases import OCCASIONAL, PHASES, WARM_UP_STEPS
from megatron.hotpath.formats.record import (
    COUNTS,
    COUNTS_OF_FORMAT_1,
    FORMAT,
    Amount,
    Amounts,
    Model,
    Note,
    Start,
    Step,
)

# A step's row has its phases, their waits, its phases on the host, its counts, and then EXTRAS.
EXTRAS = ("passes", "least_gap_us")
WIDTH = 3 * len(PHASES) + len(COUNTS) + len(EXTRAS)
# A brief row has the ordinary step's time, the OCCASIONAL phases, and then these counts.
BRIEF_COUNTS = ("microbatches", "skipped_updates", "compiles")
ALL_STEPS = range(2**62)
_MAX_LINE = 1 << 20  # a file that is not a record may have no newline for gigabytes
_BUFFER = 1 << 20
_ROUNDING_US = 1000
_MOST_STAGES = 1024
_LAST_SECOND = 2**35  # a Unix time in the year 3058; a later time is damaged

_decode = msgspec.json.Decoder(Start | Step | Note).decode


class _Versioned(msgspec.Struct):
    format: int


class _Outline(msgspec.Struct, gc=False):
    """A step's line without its figures, which take most of the time to decode."""

    step: Amount
    time: float
    counts: Amounts
    watched: str = ""
    mark: int | None = None
    model: int = 1


_decode_outline = msgspec.json.Decoder(_Outline).decode


class Wanted(NamedTuple):
    """The steps whose figures are read."""

    window: range = ALL_STEPS
    sampled: Mapping[Hashable, Container[int]] | None = None  # only these, by `attempt_key`
    brief: bool = False  # keep only a brief row of each step
    model: int | None = None  # its number; by default, the first that each attempt trains

    def of(self, start: Start) -> Container[int]:
        return self.window if self.sampled is None else self.sampled.get(attempt_key(start), ())


def attempt_key(start: Start) -> Hashable:
    """Return what the start lines of one attempt have in common."""
    return start.world_size, start.stages, start.first_step, start.job


@dataclass
class RankAttempt:
    """One rank's part of an attempt. Figures are kept only for the steps that were wanted."""

    path: Path
    start: Start
    recorded: int = 0
    last_step: int = 0
    last_time: float = 0.0
    model: int | None = None  # the steps of other models are left out
    first_steps: list[int] = field(default_factory=list)
    # The step numbers, as the first and the last of each unbroken run. The last run ends at
    # `last_step`.
    breaks: list[int] = field(default_factory=list)
    steps: array[int] = field(default_factory=lambda: array("q"))  # those that have rows
    # Float32 rows, in the file's own column order.
    rows: bytearray = field(default_factory=bytearray)
    passes: array[float] = field(default_factory=lambda: array("f"))  # forward, then backward
    watched: set[int] = field(default_factory=set)
    on_device: bool = False
    # The counts of its first and its latest step, whichever steps the user chose.
    first_counts: Sequence[int] = ()
    last_counts: Sequence[int] = ()
    first_times: Sequence[tuple[int, int]] = ()  # of its first step: each phase's time and wait
    notes: Notes = field(default_factory=Notes)
    # The allocator's retries, and their latest steps. A sample misses those that cost no time.
    retries: int = 0
    retried: deque[int] = field(default_factory=lambda: deque(maxlen=100))

    @cached_property
    def retries_at(self) -> int | None:
        counts = self.start.counts
        return counts.index("allocator_retries") if "allocator_retries" in counts else None

    @property
    def warm_up(self) -> Sequence[int]:
        """The steps that warm up. In a loop on Core, a model's steps need not follow each other."""
        first = self.start.first_step
        return self.first_steps if self.start.loop else range(first, first + WARM_UP_STEPS)

    def first_count(self, name: str) -> int:
        return dict(zip(self.start.counts, self.first_counts, strict=False)).get(name, 0)

    def last_count(self, name: str) -> int:
        return dict(zip(self.start.counts, self.last_counts, strict=False)).get(name, 0)

    def recorded_in(self, window: range) -> Numbers:
        """Return the steps in `window` that are in the file, whether or not they have rows."""
        ends = [*self.breaks[1:], self.last_step] if self.breaks else []
        firsts, lasts = np.array(ends, np.int64).reshape(-1, 2).T
        firsts = np.maximum(firsts, window.start)
        lengths = (np.minimum(lasts + 1, window.stop) - firsts).clip(0)
        return np.arange(lengths.sum()) + np.repeat(firsts - lengths.cumsum() + lengths, lengths)

    def take_rows(self) -> NDArray[np.float32]:
        """Return a row of WIDTH figures for each step, in the current format's column order.

        The rows are handed over and can be taken only once, so that the record is never in memory
        twice.
        """
        phases, counts = self.start.phases, self.start.counts
        places: list[int | None] = [
            clock * len(PHASES) + PHASES.index(name if name in PHASES else "other")
            for clock in range(3)
            for name in phases
        ]
        places += [3 * len(PHASES) + COUNTS.index(n) if n in COUNTS else None for n in counts]
        places += range(WIDTH - len(EXTRAS), WIDTH)
        found = np.frombuffer(self.rows, np.float32).reshape(-1, len(places))
        self.rows = bytearray()
        if places == list(range(WIDTH)):
            return found
        rows = np.zeros((len(found), WIDTH), np.float32)
        for column, place in zip(found.T, places, strict=True):
            if place is not None:
                rows[:, place] += column
        return rows


@dataclass
class RankFile:
    path: Path
    parts: list[RankAttempt] = field(default_factory=list)
    damaged_lines: int = 0
    cut: bool = False


def read_rank_file(path: Path, wanted: Wanted) -> RankFile:
    result = RankFile(path)
    skims = wanted.sampled is not None or wanted.window != ALL_STEPS
    steps_of: dict[int, Container[int]] = {}  # by the id of a part
    with path.open("rb", buffering=_BUFFER) as file:
        while line := file.readline(_MAX_LINE):
            if skims and result.parts and (outline := _skim(line)):
                part = _owner(outline, result.parts)
                fits = len(outline.counts) == len(part.first_counts) > 0
                if part.model and outline.model != part.model:
                    continue
                if fits and outline.step not in steps_of[id(part)]:
                    _count(outline, part, wanted.window)
                    continue
            try:
                entry = _decode(line)
            except (ValueError, RecursionError):
                if (salvaged := _salvage(line, result)) is None:
                    continue
                entry = salvaged
            if isinstance(entry, Start):
                _refuse_newer(entry.format, path)
                if valid := _begin(entry, result):
                    steps_of[id(result.parts[-1])] = wanted.of(entry)
                    result.parts[-1].model = wanted.model
            elif valid := bool(result.parts):
                part = _owner(entry, result.parts)
                if not isinstance(entry, Step):
                    _add_note(entry, part, wanted.window)
                elif entry.model == (part.model or entry.model):
                    valid = _add(entry, part, entry.step in steps_of[id(part)], wanted)
            result.damaged_lines += not valid
    return result


def _add_note(note: Note, part: RankAttempt, window: range) -> None:
    part.notes.add(note, window)
    if isinstance(note, Model) and note.number == part.model:
        start = part.start
        start.chunks, start.layers = note.chunks, note.layers
        start.settings = note.settings or start.settings


def _skim(line: bytes) -> _Outline | None:
    """Return the outline of a step's line, or None for any other line."""
    try:
        outline = _decode_outline(line)
    except (ValueError, RecursionError):
        return None
    return outline if 0 <= outline.time < _LAST_SECOND else None


def _count(step: Step | _Outline, part: RankAttempt, window: range) -> None:
    """Note what is kept of every step, whether or not it gets a row."""
    if step.step != part.last_step + 1 or not part.recorded:
        part.breaks += part.last_step, step.step
    if part.recorded < WARM_UP_STEPS:
        part.first_steps.append(step.step)
    part.recorded, part.last_step, part.last_time = part.recorded + 1, step.step, step.time
    part.last_counts = step.counts
    if step.watched:
        part.watched.add(step.step)
    if (at := part.retries_at) is not None and step.counts[at] and step.step in window:
        part.retries += step.counts[at]
        part.retried.append(step.step)


def _begin(start: Start, file: RankFile) -> bool:
    """Add the attempt that `start` opens to `file`. Return False if the line makes no sense."""
    valid = start.stage < start.stages <= min(start.world_size, _MOST_STAGES)
    if valid := valid and start.rank < start.world_size and 0 <= start.time < _LAST_SECOND:
        start.counts = start.counts or COUNTS_OF_FORMAT_1
        # An earlier release stored a script's own settings, which may hold credentials.
        for name, value in start.settings.items():
            start.settings[name] = without_credentials(value) if isinstance(value, str) else value
        file.parts.append(RankAttempt(file.path, start, 0, start.first_step - 1, start.time))
    return valid


def _owner(step: Step | _Outline | Note, parts: list[RankAttempt]) -> RankAttempt:
    """Return the attempt that wrote `step`: the latest, unless two jobs share this file."""
    last = parts[-1]
    if len(parts) == 1:
        return last
    if step.mark is not None:
        return next((part for part in reversed(parts) if part.start.mark == step.mark), last)
    if step.step == last.last_step + 1:
        return last
    return parts[-2] if step.step == parts[-2].last_step + 1 else last


def _add(step: Step, part: RankAttempt, has_row: bool, wanted: Wanted) -> bool:
    """Add a step to its attempt. Return False if the line makes no sense."""
    start, host = part.start, step.host_us
    spent, wait = step.device_us, step.device_wait_us
    if spent is None or wait is None:
        spent, wait = host, step.host_wait_us
    if not len(spent) == len(wait) == len(host) == len(start.phases):
        return False
    excess = map(operator.sub, (*wait, *step.host_wait_us), (*spent, *host))
    if max(excess, default=0) > _ROUNDING_US:  # a wait cannot be longer than its phase
        return False
    if len(step.counts) != len(start.counts) or not 0 <= step.time < _LAST_SECOND:
        return False
    _count(step, part, wanted.window)
    part.first_times = part.first_times or tuple(zip(spent, wait, strict=True))
    part.first_counts, part.model = part.first_counts or step.counts, step.model
    if not has_row:
        return True
    part.steps.append(step.step)
    if wanted.brief:
        part.rows += _brief_row(start, spent, step.counts)
        return True

    passes = gap = 0
    forward, backward = step.forward, step.backward
    if forward and backward and len(forward.us) == len(backward.us):
        passes = len(forward.us)
        for each in forward, backward:
            waited = len(each.wait_us) == passes
            part.passes.extend(map(operator.sub, each.us, each.wait_us) if waited else each.us)
        gap = min((forward if start.stage else backward).before_us, default=0)
    row = (*spent, *wait, *host, *step.counts, passes, gap)
    part.rows += struct.pack(f"{len(row)}f", *row)
    part.on_device |= spent is not host
    return True


def _brief_row(start: Start, spent: Amounts, counts: Amounts) -> bytes:
    occasional = [spent[start.phases.index(p)] if p in start.phases else 0 for p in OCCASIONAL]
    counted = [counts[start.counts.index(n)] if n in start.counts else 0 for n in BRIEF_COUNTS]
    return array("f", [sum(spent) - sum(occasional), *occasional, *counted]).tobytes()


def _salvage(line: bytes, result: RankFile) -> Start | Step | Note | None:
    """Decode a line after stripping its padding, or else count it as damaged or cut."""
    # A network file system fills the hole that a crashed client leaves with zeros.
    text = line.removeprefix(codecs.BOM_UTF8).strip(b"\0 \t\r\n")
    if not text:
        return None
    with suppress(ValueError, RecursionError):  # only a start line has a version
        _refuse_newer(msgspec.json.decode(text, type=_Versioned).format, result.path)
    try:
        entry: Start | Step | Note = _decode(text)
        return entry
    except (ValueError, RecursionError):
        if line.endswith(b"\n") or len(line) == _MAX_LINE:
            result.damaged_lines += 1
        else:
            result.cut = True
        return None


def _refuse_newer(version: int, path: Path) -> None:
    if version > FORMAT:
        raise UsageError(
            f"{path} is in record format {version}, and this hotpath reads up to {FORMAT}; "
            "upgrade megatron-hotpath"
        )
