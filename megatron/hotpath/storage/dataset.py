"""Parse --data-path and check its files, because reading a truncated file crashes the loader."""

import math
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from megatron.hotpath.base.errors import UsageError

# An .idx is this header (magic, version, token type, sequences, document boundaries), then each
# sequence's length as int32, each one's offset in the .bin as int64, and the boundaries as int64.
HEADER = struct.Struct("<9sQBQQ")
MAGIC = b"MMIDIDX\x00\x00"
VERSION = 1
UINT16 = 8
_TOKEN_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 8, 7: 4, UINT16: 2}


@dataclass(frozen=True)
class Source:
    """One dataset of a blend: a .bin file and its .idx."""

    prefix: str
    tokens: int
    token_bytes: int
    file_bytes: int


@dataclass(frozen=True)
class Blend:
    sources: tuple[Source, ...]
    weights: tuple[float, ...] | None

    @property
    def files(self) -> list[str]:
        prefixes = dict.fromkeys(source.prefix for source in self.sources)
        return [prefix + suffix for prefix in prefixes for suffix in (".bin", ".idx")]

    @property
    def size_bytes(self) -> int:
        return sum(source.file_bytes for source in set(self.sources))


class _IndexSummary(NamedTuple):
    tokens: int
    token_bytes: int


def read_blend(words: Sequence[str]) -> Blend:
    """Read the datasets that `words` name: prefixes, or pairs of weight and prefix."""
    try:
        weights = tuple(map(float, words[::2])) if len(words) % 2 == 0 else None
    except ValueError:
        weights = None
    if weights and not all(0 < weight < math.inf for weight in weights):
        raise UsageError("--data-path: every weight must be above 0")
    sources, problems = [], []
    for word in words[1::2] if weights else words:
        try:
            sources.append(_read_source(as_prefix(word.strip())))
        except UsageError as error:
            problems.append(str(error))
    if problems:
        more = f"; and {len(problems) - 5} more" if problems[5:] else ""
        raise UsageError("; ".join(problems[:5]) + more)
    return Blend(tuple(sources), weights)


def as_prefix(word: str) -> str:
    """Return a dataset's prefix, without the dot, .bin or .idx that tab completion may add."""
    if "://" in word:
        raise UsageError(f"{word}: only mounted filesystems can be measured")
    stem, suffix = os.path.splitext(word)
    return stem if suffix in (".", ".bin", ".idx") and not os.path.exists(word + ".idx") else word


def _read_source(prefix: str) -> Source:
    data, index = prefix + ".bin", prefix + ".idx"
    if missing := [path for path in (data, index) if not os.path.isfile(path)]:
        if missing[1:] and (inside := min(Path(prefix).glob("*.idx"), default=None)):
            example = inside.with_suffix("")
            raise UsageError(f"{prefix} is a folder: give a prefix in it, such as {example}")
        raise UsageError(f"{' and '.join(missing)} {'are' if missing[1:] else 'is'} missing")
    try:
        with open(data, "rb") as data_file, open(index, "rb") as index_file:
            data_bytes = data_file.seek(0, os.SEEK_END)
            tokens, token_bytes = _read_index(index_file, index)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or prefix}: {error.strerror}") from None
    _require_size(data, data_bytes, tokens * token_bytes)
    return Source(prefix, tokens, token_bytes, data_bytes + os.path.getsize(index))


def _read_index(file: BinaryIO, path: str) -> _IndexSummary:
    size = os.fstat(file.fileno()).st_size
    _require_size(path, size, HEADER.size)
    magic, version, code, sequences, boundaries = HEADER.unpack(file.read(HEADER.size))
    if magic != MAGIC or code not in _TOKEN_BYTES:
        raise UsageError(f"{path} is not a Megatron index")
    if version != VERSION:
        raise UsageError(f"{path} has format {version}, and only {VERSION} is known")
    _require_size(path, size, HEADER.size + 12 * sequences + 8 * boundaries)
    if not sequences:
        raise UsageError(f"{path} lists no documents")

    def integer_before(end: int, width: int) -> int:
        file.seek(HEADER.size + end - width)
        return int.from_bytes(file.read(width), "little")

    if integer_before(12 * sequences + 8 * boundaries, 8) != sequences:
        raise UsageError(f"{path} is damaged: its documents do not add up")
    last_length, last_offset = integer_before(4 * sequences, 4), integer_before(12 * sequences, 8)
    return _IndexSummary(last_offset // _TOKEN_BYTES[code] + last_length, _TOKEN_BYTES[code])


def _require_size(path: str, size: int, needed: int) -> None:
    if size < needed:
        raise UsageError(f"{path} is cut short: it has {size:,} bytes and needs {needed:,}")
