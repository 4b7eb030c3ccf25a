"""A rank's files in `watch/`. They stay open, so that a beat makes no metadata call."""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from megatron.hotpath.formats import pulse, request


class Files:
    def __init__(self, directory: Path, rank: int) -> None:
        folder = directory / pulse.FOLDER
        folder.mkdir(parents=True, exist_ok=True)
        self._slow_path = pulse.file_of(folder, rank, "slow")
        self._slow: int | None = None
        self._pulse = _open(pulse.file_of(folder, rank, "pulse"), os.O_TRUNC)
        try:
            self.stacks = _open(pulse.file_of(folder, rank, "stacks"), os.O_TRUNC | os.O_APPEND)
        except OSError:
            os.close(self._pulse)  # or each new try would use up a descriptor
            raise
        if rank == 0:  # NFS remembers for up to a minute that a name does not exist
            with contextlib.suppress(OSError):
                os.close(os.open(folder / request.FILE_NAME, os.O_CREAT | os.O_EXCL, 0o644))

    def beat(self, now: pulse.Pulse) -> None:
        """Readers take the first line, so the tail of a longer one may stay."""
        os.pwrite(self._pulse, encode(now), 0)
        os.fdatasync(self._pulse)  # or NFS would keep it from other hosts
        if os.lseek(self.stacks, 0, os.SEEK_CUR):  # the GIL was held, and is free again
            os.ftruncate(self.stacks, 0)
            os.lseek(self.stacks, 0, os.SEEK_SET)

    def add(self, step: pulse.SlowStep) -> None:
        if self._slow is None:
            self._slow = _open(self._slow_path, os.O_APPEND)
        os.write(self._slow, encode(step))


type Task = Callable[[Files], None]


def encode(value: msgspec.Struct) -> bytes:
    # json, not msgspec: a path that is not UTF-8 must not cost the line.
    text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="replace") + b"\n"


def _open(path: Path, flags: int) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | flags, 0o666)
