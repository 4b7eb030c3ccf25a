"""Writes a rank's files in `watch/`: its heartbeat, stack dumps, slow steps and peak memory."""

import contextlib
import faulthandler
import json
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from megatron.hotpath.formats import pulse, request


class WatchFiles:
    """Holds the rank's files open, so that writing a heartbeat makes no metadata call."""

    def __init__(self, directory: Path, rank: int) -> None:
        folder = directory / pulse.FOLDER
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._rank = folder, rank
        self._appending: dict[str, int] = {}
        self._heartbeat = _open(pulse.file_of(folder, rank, "pulse"), os.O_TRUNC)
        try:
            self.stacks = _open(pulse.file_of(folder, rank, "stacks"), os.O_TRUNC | os.O_APPEND)
        except OSError:
            os.close(self._heartbeat)  # otherwise each retry would use up a descriptor
            raise
        # Create the request file now: NFS remembers for up to a minute that a name does not exist.
        if rank == 0:
            with contextlib.suppress(OSError):
                os.close(os.open(folder / request.FILE_NAME, os.O_CREAT | os.O_EXCL, 0o644))

    def write_heartbeat(self, heartbeat: pulse.Heartbeat) -> None:
        """Overwrite the heartbeat, and drop any stack dump, which is now out of date.

        Readers take only the first line, so the tail of a longer heartbeat may stay behind it.
        """
        os.pwrite(self._heartbeat, encode(heartbeat), 0)
        if os.lseek(self.stacks, 0, os.SEEK_CUR):  # the GIL was held, and is free again
            os.ftruncate(self.stacks, 0)
            os.lseek(self.stacks, 0, os.SEEK_SET)

    def sync(self) -> None:
        """Flush the heartbeat. Without this, other nodes would not see it on NFS."""
        os.fdatasync(self._heartbeat)

    def append(self, kind: Literal["slow", "memory"], line: msgspec.Struct) -> None:
        if kind not in self._appending:
            path = pulse.file_of(self._folder, self._rank, kind)
            self._appending[kind] = _open(path, os.O_APPEND)
        os.write(self._appending[kind], encode(line))


type FileTask = Callable[[WatchFiles], None]


def encode(value: msgspec.Struct) -> bytes:
    # Not msgspec's encoder, which would reject the whole line for a path that is not UTF-8.
    text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="replace") + b"\n"


def _open(path: Path, flags: int) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | flags, 0o666)


class FaultDumper:
    """Has faulthandler dump the stack of a rank that gets SIGTERM or crashes.

    It dumps only the interrupted thread. Reading the frames of a thread that is running can crash
    the process, so sentinel.py reads those from outside.
    """

    def __init__(self) -> None:
        self._on_signal = self._on_crash = False
        os.register_at_fork(after_in_child=self.stop)  # a loader worker's crash is not its rank's

    def write_to(self, fd: int) -> None:
        """Send the dumps to `fd`. Handlers that the script has installed stay as they are."""
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            # A handler written in Python would keep the signal from ending a hung rank.
            faulthandler.register(signal.SIGTERM, fd, all_threads=False, chain=True)
            self._on_signal = True
        if not faulthandler.is_enabled():
            faulthandler.enable(fd, all_threads=False)
            self._on_crash = True

    def stop(self) -> None:
        if self._on_signal and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            faulthandler.unregister(signal.SIGTERM)
        if self._on_crash:
            faulthandler.disable()
        self._on_signal = self._on_crash = False
