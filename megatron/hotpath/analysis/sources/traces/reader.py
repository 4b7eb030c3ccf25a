"""Streams the events of a Chrome trace, a block at a time.

A block is cut where one event seems to end and the next to begin, and msgspec decodes it as an
array. A wrong cut cannot decode, so the guess is safe. A block that fails, through a wrong cut or
through damage, is decoded one event at a time.
"""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from megatron.hotpath.analysis.sources.traces import event_json
from megatron.hotpath.analysis.sources.traces.event_json import Event, decode_event, decode_events
from megatron.hotpath.base.errors import UsageError

BLOCK_BYTES = 112 << 10  # from 128 KiB, malloc maps fresh pages for each block
_LOOK_AHEAD_BYTES = 1 << 20
MAX_EVENT_BYTES = 16 << 20  # also the limit for metadata before or after the events
MAX_DEPTH = 200

_EVENTS_KEY = re.compile(rb'"traceEvents"\s*+:\s*+\[')
_JOB_KEY = re.compile(rb'"distributedInfo"\s*+:\s*+(?=\{)')
_BETWEEN_EVENTS = re.compile(rb'\}[\s,\0]*+\{\s*+"[^"]{1,64}+"\s*+:')
_EVENT_OR_TRACE = re.compile(rb'"(ph|traceEvents)"\s*+:')
_GARBAGE = re.compile(rb"[^{\]]*+")
_FILLER = re.compile(rb"[\s,\0]*+")  # a crash can leave a file's last pages zeroed
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_BRACKET_STEP = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError)


class BadTraceError(UsageError):
    """A file cannot be read as a trace. The message continues a sentence after the file's name."""


_GZIP_MAGIC = b"\x1f\x8b"


class _Decoded(NamedTuple):
    events: list[Event]
    rest: bytes


class TraceBytes:
    """Reads a trace file as UTF-8, unzipping it if need be, up to any damage."""

    def __init__(self, file: io.BufferedReader, on_progress: Callable[[int], None]) -> None:
        self.ended = False
        self.damage = ""  # why the gzip stream stopped early
        self._file = file
        self._on_progress = on_progress
        zipped = file.peek(2).startswith(_GZIP_MAGIC)
        self._stream = gzip.GzipFile(fileobj=file) if zipped else file
        self._utf16: codecs.IncrementalDecoder | None = None
        self._started = False

    def read(self, size: int) -> bytes:
        """Return about `size` bytes, and fewer only at the end of the file."""
        data = self._read(size if self._started else max(size, 4))
        if not self._started:
            self._started = True
            if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                self._utf16 = codecs.getincrementaldecoder("utf-16")("replace")
            data = data.removeprefix(codecs.BOM_UTF8)
        if self._file.seekable():
            self._on_progress(self._file.tell())
        return self._utf16.decode(data).encode() if self._utf16 else data

    def _read(self, size: int) -> bytes:
        parts = []
        while size > 0 and not self.ended:
            try:
                # `read` would throw away what it had unzipped when it met the damage.
                part = self._stream.read1(size)
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                part = b""
                self.damage = "cut short" if isinstance(error, EOFError) else f"damaged ({error})"
            self.ended = not part
            size -= len(part)
            parts.append(part)
        return b"".join(parts)


class Reader:
    def __init__(self, source: TraceBytes, block_bytes: int = BLOCK_BYTES) -> None:
        self.job: dict[str, Any] = {}  # the trace's `distributedInfo`
        self.mended = 0
        self.skipped = 0
        self.closed = False  # the array of events had its `]`
        self.another_trace_follows = False
        self._source = source
        self._block_bytes = block_bytes

    def blocks(self) -> Iterator[list[Event]]:
        try:
            buffer = self._read_head()
            while True:
                events, buffer = self._take_block(buffer)
                if not events or self._source.ended:
                    rest, buffer = self._take_one_by_one(buffer)
                    events += rest
                yield events
                if self.closed or self._source.ended:
                    break
                buffer = self._extend(buffer, "holds an event of over {} MB, which is the limit")
            self._read_tail(buffer)
        except RecursionError:
            raise _too_deep() from None

    def _extend(self, buffer: bytes, error_if_full: str) -> bytes:
        room = MAX_EVENT_BYTES - len(buffer)
        if room <= 0:
            raise BadTraceError(error_if_full.format(MAX_EVENT_BYTES >> 20))
        # Doubling keeps the retries on one huge event linear.
        return buffer + self._source.read(min(max(self._block_bytes, len(buffer)), room))

    def _read_head(self) -> bytes:
        buffer = b""
        while not self._source.ended:
            error_if_full = 'is not a profiler trace: it has no "traceEvents" in its first {} MB'
            buffer = self._extend(buffer, error_if_full)
            first = buffer.lstrip()[:1]
            if first == b"[":
                return buffer.lstrip()[1:]
            if first not in (b"{", b""):
                raise BadTraceError(
                    "is not a profiler trace: it is not JSON, gzipped JSON or an Nsight export"
                )
            if key := _EVENTS_KEY.search(buffer):
                self._find_job(buffer[: key.start()])
                return buffer[key.end() :]
        if self._source.damage:
            raise BadTraceError(f"is {self._source.damage} before its first event")
        if not buffer.strip():
            raise BadTraceError("is empty")
        raise BadTraceError('is not a profiler trace: it has no "traceEvents" list')

    def _read_tail(self, buffer: bytes) -> None:
        if self.closed:
            buffer += self._source.read(MAX_EVENT_BYTES)
            self.another_trace_follows = bool(_EVENTS_KEY.search(buffer))
            self._find_job(buffer)

    def _find_job(self, metadata: bytes) -> None:
        # Decode this key alone, so that damage elsewhere in the metadata does not lose the rank.
        if not self.job and (key := _JOB_KEY.search(metadata)):
            try:
                self.job, _ = event_json.lenient(metadata[key.end() :].decode("latin-1"))
            except ValueError:
                self.job = {}

    def _take_block(self, buffer: bytes) -> _Decoded:
        cut, reach = 0, 2048
        while not cut and reach < 16 * len(buffer):
            found = _BETWEEN_EVENTS.finditer(buffer, max(0, len(buffer) - reach))
            cut = max((match.start() + 1 for match in found), default=0)
            reach *= 16
        block = b"".join((b"[", memoryview(buffer)[_skip(_FILLER, buffer, 0) : cut], b"]"))
        try:
            events = decode_events(block)
        except _UNDECODABLE:
            return _Decoded([], buffer)
        _check_depth(block, MAX_DEPTH + 1)
        return _Decoded(events, buffer[cut:])

    def _take_one_by_one(self, buffer: bytes) -> _Decoded:
        events = []
        guess = 0
        start = _skip(_FILLER, buffer, 0)
        while start < len(buffer):
            end: int | None
            if buffer[start] != ord("{"):
                end = self._skip_garbage(buffer, start)
            else:
                if guess <= start:
                    between = _BETWEEN_EVENTS.search(buffer, start)
                    guess = between.start() + 1 if between else len(buffer)
                end = guess
                try:
                    events.append(decode_event(memoryview(buffer)[start:end]))
                    _check_depth(buffer[start:end], MAX_DEPTH)
                except _UNDECODABLE:
                    end = event_json.find_end(buffer, start, guess, more=not self._source.ended)
                    if end is not None:
                        events += self._decode_or_repair(buffer[start:end], last=end == len(buffer))
            if end is None:
                break
            start = _skip(_FILLER, buffer, end)
        return _Decoded(events, buffer[start:])

    def _skip_garbage(self, buffer: bytes, start: int) -> int | None:
        """Return where the next event may start.

        Return None if the array closes here, or if more bytes are needed to tell.
        """
        if buffer[start] != ord("]"):
            self.skipped += 1
            end = _skip(_GARBAGE, buffer, start)
            _check_depth(buffer[start:end], MAX_DEPTH)
            return end
        # A `]` from a broken event must not be taken for the array's end, or all later events are
        # lost.
        later = _EVENT_OR_TRACE.search(buffer, start)
        if later and later[1] == b"ph":
            return max(start + 1, buffer.rfind(b"{", start, later.start()))
        self.closed = bool(later) or self._source.ended or len(buffer) - start > _LOOK_AHEAD_BYTES
        return None

    def _decode_or_repair(self, piece: bytes, last: bool) -> list[Event]:
        try:
            event: Event | None = decode_event(piece)
        except _UNDECODABLE:
            event = event_json.mend(piece, last=last)
            self.mended += event is not None
        if event is None:
            self.skipped += 1
            return []
        _check_depth(piece, MAX_DEPTH)
        return [event]


def _skip(pattern: re.Pattern[bytes], buffer: bytes, start: int) -> int:
    match = pattern.match(buffer, start)
    return match.end() if match else start


def _check_depth(text: bytes, limit: int) -> None:
    def depth(text: bytes) -> int:
        steps = np.frombuffer(text.translate(_BRACKET_STEP, _NOT_BRACKETS), np.int8)
        return int(steps.cumsum().max(initial=0)) if len(steps) > limit else 0

    # Removing the strings is slow, so do it only if the text is too deep with them.
    if depth(text) > limit and depth(_STRING.sub(b"", text)) > limit:
        raise _too_deep()


def _too_deep() -> BadTraceError:
    return BadTraceError(f"is nested over {MAX_DEPTH} levels deep, which is the limit")
