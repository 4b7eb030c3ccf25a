"""Signs of life where no phase begins or ends for long, as in start-up and in a save."""

import contextlib
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from megatron.hotpath.job.recording.watch import threads

_OWN_BYTES = 256
_CHILD_BYTES = 8192  # more than a child writes to send us its stack
_BUSY = 0.1  # of a core
_ON_DISK = ("D", "I")


class Signs(NamedTuple):
    moved_bytes: bool
    working: bool  # on a CPU, or blocked on a disk


class Activity:
    def __init__(self) -> None:
        self._bytes: dict[str, int] = {}
        self._cpu: dict[int, float] = {}
        self._since: float | None = None

    def forget(self) -> None:
        self._bytes, self._cpu, self._since = {}, {}, None

    def since_last_call(self, waiting: bool) -> Signs:
        """A rank that is `waiting` for a GPU spins, which is no work."""
        now, moved, on_disk = time.monotonic(), False, False
        processes = psutil.Process().children(recursive=True)
        ours = {str(t.native_id) for t in threading.enumerate() if t.name.startswith(threads.OURS)}
        places = {t: _OWN_BYTES for t in Path("/proc/self/task").iterdir() if t.name not in ours}
        places |= {Path("/proc", str(child.pid)): _CHILD_BYTES for child in processes}
        counts, cpu = {}, {}
        for place, enough in places.items():
            with contextlib.suppress(OSError, ValueError, IndexError):
                on_disk |= (place / "stat").read_text().rpartition(")")[2].split()[0] in _ON_DISK
                words = (place / "io").read_text().split()
                counts[place.name] = count = int(words[1]) + int(words[3])
                moved |= count - self._bytes.get(place.name, count) > enough
        for process in processes if waiting else [psutil.Process(), *processes]:
            with contextlib.suppress(psutil.Error):
                cpu[process.pid] = sum(process.cpu_times()[:2])
        used = max((total - self._cpu.get(pid, total) for pid, total in cpu.items()), default=0)
        # The first call has nothing to compare with, and must not pass for idleness.
        busy = self._since is None or used > _BUSY * (now - self._since)
        self._bytes, self._cpu, self._since = counts, cpu, now
        return Signs(moved, busy or on_disk)
