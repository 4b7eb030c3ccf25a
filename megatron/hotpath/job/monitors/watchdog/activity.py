"""Looks in /proc for signs that a rank or its children are working, when no phase has changed."""

import contextlib
import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import psutil

# A thread or a child shows work if it reads and writes more than this between two looks.
_OWN_BYTES = 256
_CHILD_BYTES = 8192  # more than a child writes to send us its stack
# A gap this long between two looks means that the job was paused, so it is no evidence of idleness.
_PAUSED_SECONDS = 10
_TICKS = os.sysconf("SC_CLK_TCK")
_ON_DISK, _STOPPED = ("D", "I"), ("T", "t")
# System calls that can block on a file without putting the thread in state D, as on FUSE, a FIFO or
# a lock. `_BY_PATH` has open, stat, mkdir and rename. `_BY_DESCRIPTOR` has read, write, lock and
# sync.
_BY_PATH, _BY_DESCRIPTOR = {
    "x86_64": ({2, 4, 6, 82, 83, 257, 262, 332}, {0, 1, 17, 18, 19, 20, 72, 73, 74, 75, 217}),
    "aarch64": ({34, 38, 56, 79, 291}, {25, 32, 61, 63, 64, 65, 66, 67, 68, 82, 83}),
}.get(os.uname().machine, (set(), set()))


class SignsOfWork(NamedTuple):
    moved_bytes: bool
    working: bool  # it used the CPU
    awaits_file: bool
    stopped: bool

    @property
    def only_awaits_file(self) -> bool:
        return self.awaits_file and not (self.working or self.moved_bytes)


def _is_in_a_file_call(proc_dir: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):  # the thread is running, or we may not look
        call, descriptor, *_ = (proc_dir / "syscall").read_text().split()
        if int(call) not in _BY_DESCRIPTOR:
            return int(call) in _BY_PATH
        path = os.readlink(proc_dir / "fd" / str(int(descriptor, 16)))
        return path.startswith("/") and not path.startswith("/dev/")
    return False


class Activity:
    def __init__(self, pid: int, busy: float) -> None:
        """Watch `pid`. A thread or child is working if it uses over the share `busy` of a core."""
        self._pid, self._busy = pid, busy
        self.forget()

    def forget(self) -> None:
        self._bytes: dict[Path, int] = {}
        self._cpu: dict[Path, float] = {}
        self._since: float | None = None

    def since_last_call(
        self, waiting: bool, our_threads: Collection[int | None] = ()
    ) -> SignsOfWork:
        """Return the signs of work since the previous call.

        A rank that is `waiting` for other ranks or a GPU spins, so its own CPU time is ignored.
        """
        now, moved, awaits_file, stopped = time.monotonic(), False, False, False
        own = Path(f"/proc/{self._pid}/task").iterdir()
        proc_dirs = {thread: _OWN_BYTES for thread in own if int(thread.name) not in our_threads}
        children = psutil.Process(self._pid).children(recursive=True)
        proc_dirs |= {Path(f"/proc/{child.pid}"): _CHILD_BYTES for child in children}
        counts, cpu = {}, {}
        for proc_dir, least_bytes in proc_dirs.items():
            is_own = proc_dir.parent.name == "task"
            with contextlib.suppress(OSError, ValueError, IndexError):
                fields = (proc_dir / "stat").read_text().rpartition(")")[2].split()
                awaits_file |= fields[0] in _ON_DISK or _is_in_a_file_call(proc_dir)
                stopped |= is_own and fields[0] in _STOPPED
                # Fields 11 to 14 include the CPU time of children that have ended.
                if not (is_own and waiting):
                    cpu[proc_dir] = sum(map(int, fields[11:15])) / _TICKS
                words = (proc_dir / "io").read_text().split()
                counts[proc_dir] = count = int(words[1]) + int(words[3])
                moved |= count - self._bytes.get(proc_dir, count) > least_bytes
        # The first call has nothing to compare with, and must not report idleness.
        seconds = _PAUSED_SECONDS if self._since is None else now - self._since
        used = max(
            (total - self._cpu.get(proc_dir, 0) for proc_dir, total in cpu.items()), default=0
        )
        self._bytes, self._cpu, self._since = counts, cpu, now
        busy = seconds >= _PAUSED_SECONDS or used > self._busy * seconds
        return SignsOfWork(moved, busy, awaits_file, stopped)
