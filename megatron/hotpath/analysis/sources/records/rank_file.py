"""Read one rank's record, keeping whatever is sound."""

import codecs
import struct
from array import array
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.formats.phases import PHASES
from megatron.hotpath.formats.record import COUNTS, FORMAT, Start, Step

# A step as float32s: its phases, their waits, its phases on the host, then its counts.
WIDTH = 3 * len(PHASES) + len(COUNTS)
_ROW = struct.Struct(f"{WIDTH}f")
_MAX_LINE = 1 << 16  # a file that is no record may have no newline in gigabytes

_decode = msgspec.json.Decoder(Start | Step).decode


class _Versioned(msgspec.Struct):
    format: int


@dataclass
class Attempt:
    start: Start
    steps: array[int] = field(default_factory=lambda: array("q"))
    rows: bytearray = field(default_factory=bytearray)
    on_device: bool = False


@dataclass
class RankFile:
    path: Path
    attempts: list[Attempt] = field(default_factory=list)
    damaged_lines: int = 0
    cut: bool = False


def read_rank_file(path: Path, window: range) -> RankFile:
    result = RankFile(path)
    attempt = None
    with path.open("rb") as file:
        while line := file.readline(_MAX_LINE):
            try:
                entry = _decode(line)
            except (ValueError, RecursionError):
                if (salvaged := _salvage(line, result)) is None:
                    continue
                entry = salvaged
            if isinstance(entry, Start):
                _refuse_newer(entry.format, path)
                attempt = Attempt(entry)
                result.attempts.append(attempt)
            elif attempt is None:
                result.damaged_lines += 1
            elif entry.step in window:
                spent, wait = entry.device_us, entry.device_wait_us
                if spent is None or wait is None:
                    spent, wait = entry.host_us, entry.host_wait_us
                else:
                    attempt.on_device = True
                attempt.steps.append(entry.step)
                attempt.rows += _ROW.pack(*spent, *wait, *entry.host_us, *entry.counts)
    return result


def _salvage(line: bytes, result: RankFile) -> Start | Step | None:
    # A network file system fills the hole that a crashed client leaves with zeros.
    text = line.removeprefix(codecs.BOM_UTF8).strip(b"\0 \t\r\n")
    if not text:
        return None
    with suppress(ValueError, RecursionError):  # only a start line has a version
        _refuse_newer(msgspec.json.decode(text, type=_Versioned).format, result.path)
    try:
        entry: Start | Step = _decode(text)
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
