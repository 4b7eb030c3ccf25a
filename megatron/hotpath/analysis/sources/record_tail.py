"""Reads the latest steps of one rank's record, in a time that hardly grows with the file."""

import codecs
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from megatron.hotpath.formats.record import COUNTS_OF_FORMAT_1, FORMAT, Start, Step

_SPAN = 256 << 10  # in bytes: several of the longest lines that a job writes

_decode = msgspec.json.Decoder(Start | Step).decode


class Tail(NamedTuple):
    start: Start
    steps: list[Step]


def read_tail(path: Path, since: float, most_steps: int) -> Tail | None:
    """Return the file's last attempt and its latest steps, if the attempt began after `since`.

    `since` is by the rank's own clock. Damaged lines are skipped.
    """
    with contextlib.suppress(OSError):
        if path.is_file():  # a device or a pipe might never end
            with path.open("rb") as file:
                return _read(file, since, most_steps)
    return None


def _read(file: BinaryIO, since: float, most_steps: int) -> Tail | None:
    size = os.fstat(file.fileno()).st_size
    if not (latest := list(_entries(file, max(0, size - _SPAN), size))):
        return None
    mark = latest[-1].mark

    def is_current(entry: Start | Step) -> bool:
        # Format 1 has no marks. A mark is the better test, since the nodes' clocks may differ.
        return entry.mark == mark and (mark is not None or entry.time >= since)

    # The start line says what the steps' arrays hold, and may be anywhere. Find it by bisection.
    low, high = 0, size
    while high - low > _SPAN:
        middle = (low + high) // 2
        entry = next(_entries(file, middle, middle + _SPAN), None)
        low, high = (low, middle) if entry and is_current(entry) else (middle, high)
    near = filter(is_current, _entries(file, low, high + _SPAN))
    start = next((entry for entry in near if isinstance(entry, Start)), None)
    if not start or start.time < since or start.format > FORMAT or not start.world_size:
        return None
    start.counts = start.counts or COUNTS_OF_FORMAT_1
    steps = [e for e in latest if isinstance(e, Step) and is_current(e) and _fits(e, start)]
    model = steps[-1].model if steps else 1  # the steps of two models do not mix
    return Tail(start, [step for step in steps if step.model == model][-most_steps:])


def _entries(file: BinaryIO, begin: int, end: int) -> Iterator[Start | Step]:
    """Yield the readable lines that begin between two offsets. Part of a line is not readable."""
    file.seek(begin)
    while file.tell() < end and (line := file.readline(_SPAN)):
        try:
            entry = _decode(line.strip(b"\0").removeprefix(codecs.BOM_UTF8))
        except (ValueError, RecursionError):
            continue
        yield entry


def _fits(step: Step, start: Start) -> bool:
    times = step.host_us, step.host_wait_us, step.device_us, step.device_wait_us
    lengths = {len(each) for each in times if each is not None}
    return lengths == {len(start.phases)} and len(step.counts) == len(start.counts)
