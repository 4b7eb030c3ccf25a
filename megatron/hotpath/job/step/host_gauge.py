"""Samples this rank's host memory on a thread of its own, for the record and the watchdog.

It samples every two seconds, and ten times a second while memory climbs to new heights. The thread
is separate because a read of another process's page tables can block.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from megatron.hotpath.base import host_memory
from megatron.hotpath.base.host_memory import figure
from megatron.hotpath.job.step import threads

ROOT = Path("/")  # where the cgroups' files and /proc/meminfo are

_QUICK_SECONDS, _SLOW_SECONDS = 0.1, 2.0
_CLIMB_BYTES = 4 << 20
_MOST_CHILDREN = 256
# The kernel walks a child's page tables to say what it shares. Leave at least this long between two
# walks, and this many times as long as the last one took.
_WALK_SECONDS, _WALK_PAUSE = 10.0, 500


class Sample(NamedTuple):
    own: int  # the rank's own process
    workers: int  # its children, such as loader workers and checkpoint writers
    limit: host_memory.Limit


class Gauge:
    def __init__(self) -> None:
        self._files = host_memory.OpenFiles()
        groups = host_memory.cgroups(ROOT)
        self._limited = [group for group in groups if host_memory.limit_of(group)]
        self._shared_at_start = figure(host_memory.read_file(f"{ROOT}/proc/meminfo"), "Shmem")
        self._inherited: dict[int, int] = {}  # for each child, what it shares with its parent
        self._next_walk = 0.0

    def sample(self) -> Sample:
        read = self._files.read
        meminfo, status = read(f"{ROOT}/proc/meminfo"), read("/proc/self/status")
        # Batches and pinned buffers are shared memory. So is a dataset that was in /dev/shm before
        # the job began, but mapping that takes no more memory.
        new_shared = max(0, figure(meminfo, "Shmem") - self._shared_at_start)
        found = Sample(
            _private_bytes(status) + min(figure(status, "RssShmem"), new_shared),
            self._workers(),
            host_memory.tightest_limit(meminfo, self._limited, read),
        )
        self._files.close_unused()
        return found

    def close(self) -> None:
        self._files.close_unused()

    def _workers(self) -> int:
        """Return the children's memory, without the pages that a fork left shared."""
        read, now = self._files.read, time.monotonic()
        sizes = {pid: _private_bytes(read(f"/proc/{pid}/status")) for pid in self._children()}
        walk_all = now >= self._next_walk
        known = {} if walk_all else self._inherited
        self._inherited = {
            pid: known[pid] if pid in known else _inherited_bytes(pid) for pid in sizes
        }
        if walk_all:
            self._next_walk = now + max(_WALK_SECONDS, _WALK_PAUSE * (time.monotonic() - now))
        return sum(max(0, size - self._inherited[pid]) for pid, size in sizes.items())

    def _children(self) -> list[int]:
        """Return the descendants that main threads started. psutil would read all of /proc."""
        found = [os.getpid()]
        for pid in found:
            if len(found) < _MOST_CHILDREN:
                found += map(int, self._files.read(f"/proc/{pid}/task/{pid}/children").split())
        return found[1:]


def _private_bytes(status: bytes) -> int:
    return figure(status, "RssAnon") + figure(status, "VmSwap")


def _inherited_bytes(pid: int) -> int:
    rollup = host_memory.read_file(f"/proc/{pid}/smaps_rollup")
    return max(0, figure(rollup, "Anonymous") - figure(rollup, "Private_Dirty"))


latest: Sample | None = None
on_sample: list[Callable[[Sample], None]] = []  # called on the gauge's thread

_users = 0
_wake = threading.Event()  # each thread has its own, and ends when it is no longer this one


def sample_soon() -> None:
    _wake.set()


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Keep `latest` fresh for the length of the block."""
    global _users, _wake
    _users += 1
    if _users == 1:
        threads.start("memory", _run, _wake)
    try:
        yield
    finally:
        _users -= 1
        if not _users:
            old, _wake = _wake, threading.Event()
            old.set()


def _run(wake: threading.Event) -> None:
    global latest
    highest, pause = 0, _QUICK_SECONDS
    # Whatever the error, training goes on, and the record has no host memory.
    with contextlib.suppress(Exception), contextlib.closing(Gauge()) as gauge:
        while wake is _wake:
            latest = now = gauge.sample()
            for callback in tuple(on_sample):
                callback(now)
            pause = min(2 * pause, _SLOW_SECONDS)
            if now.own + now.workers > highest + _CLIMB_BYTES:
                highest, pause = now.own + now.workers, _QUICK_SECONDS
            if wake.wait(pause):
                wake.clear()
                highest = 0  # a new period has begun, whose level may be lower
    if wake is _wake:
        latest = None
