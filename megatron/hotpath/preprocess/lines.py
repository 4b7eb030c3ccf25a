"""Read the input files as chunks of numbered lines."""

import glob
import gzip
import io
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from megatron.hotpath.base.errors import UsageError

_CHUNK_CHARACTERS = 128 * 1024  # tens of milliseconds of work: far more than sending it costs
_GZIP = b"\x1f\x8b"
_OTHER_FORMATS = {
    b"\x28\xb5\x2f\xfd": "is zstd: pass --input <(zstdcat FILE)",
    b"\xfd7zXZ": "is xz: pass --input <(xzcat FILE)",
    b"BZh": "is bzip2: pass --input <(bzcat FILE)",
    b"PAR1": "is Parquet: export it as JSON Lines",
    b"\xff\xfe": "is UTF-16: save it as UTF-8",
    b"\xfe\xff": "is UTF-16: save it as UTF-8",
}


@dataclass(frozen=True)
class Chunk:
    path: str
    first_line: int
    lines: list[str]
    bytes_read: int  # of all the inputs so far


def find_inputs(names: Sequence[str]) -> list[str]:
    """Return the files to read. A name that is no file is a pattern, whose matches are sorted."""
    paths = []
    for name in names:
        matches = [name] if os.path.exists(name) else sorted(glob.glob(name))
        if not matches:
            raise UsageError(f"{name}: no such file")
        paths += matches
    for path in paths:
        if os.path.isdir(path):
            raise UsageError(f"{path} is a directory: name the files in it")
        if not os.access(path, os.R_OK):
            raise UsageError(f"{path}: no permission to read it")
    return paths


def total_bytes(paths: Sequence[str]) -> int | None:
    """Return the size of all the inputs, or None if one of them is a pipe."""
    return sum(map(os.path.getsize, paths)) if all(map(os.path.isfile, paths)) else None


def read_chunks(paths: Sequence[str]) -> Iterator[Chunk]:
    done = 0
    for path in paths:
        before, line = done, 1
        with open(path, "rb") as raw, _as_text(raw, path) as text:
            try:
                while lines := text.readlines(_CHUNK_CHARACTERS):
                    done = before + raw.tell() if raw.seekable() else done + sum(map(len, lines))
                    yield Chunk(path, line, lines, done)
                    line += len(lines)
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise UsageError(f"{path} is cut short or damaged: {error}") from None


def _as_text(raw: io.BufferedReader, path: str) -> io.TextIOWrapper:
    start = raw.peek()
    for magic, advice in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise UsageError(f"{path} {advice}")
    stream = gzip.GzipFile(fileobj=raw) if start.startswith(_GZIP) else raw
    # Let invalid UTF-8 through, so that the encoder can report the number of the line.
    return io.TextIOWrapper(stream, encoding="utf-8", errors="surrogateescape")
