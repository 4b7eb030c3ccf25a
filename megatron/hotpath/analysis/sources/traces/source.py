"""The bytes of a trace file: unzipped, as UTF-8, and as far as they can be read."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable

_GZIP_MAGIC = b"\x1f\x8b"


class TraceBytes:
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
        """About `size` bytes; fewer only at the end."""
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
