"""Reads host memory from /proc and from cgroups of either version.

The page cache never counts as used, since the kernel drops it before it kills anything. That is why
psutil's resident size will not do: it grows with every page of a mapped dataset that is read.

The sentinel's process imports this module, so import nothing heavy here.
"""

import contextlib
import os
import re
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

type Reader = Callable[[str], bytes]  # returns a file's bytes, or none if it cannot be read

_RECENT_SECONDS = 60


class CgroupFiles(NamedTuple):
    """What a version of cgroups calls its files, and its reclaimable memory in `memory.stat`."""

    mount: str
    limit: str
    usage: str
    events: str
    reclaimable: tuple[str, ...]


_V1 = CgroupFiles(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "memory.oom_control",
    ("total_active_file", "total_inactive_file"),
)
_V2 = CgroupFiles(
    "sys/fs/cgroup",
    "memory.max",
    "memory.current",
    "memory.events",
    ("active_file", "inactive_file", "slab_reclaimable"),
)


class Cgroup(NamedTuple):
    folder: Path
    files: CgroupFiles


class Limit(NamedTuple):
    """A limit on host memory, and what all the processes under it use."""

    used: int
    limit: int
    is_cgroup: bool  # otherwise it is the node's RAM


def read_file(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read()
    return b""


class OpenFiles:
    """A `Reader` that keeps its files open. Each system call makes a thread queue for the GIL."""

    def __init__(self) -> None:
        self._descriptors: dict[str, int] = {}
        self._used: set[str] = set()

    def read(self, path: str) -> bytes:
        try:
            if path not in self._descriptors:
                self._descriptors[path] = os.open(path, os.O_RDONLY)
            data = os.pread(self._descriptors[path], 1 << 14, 0)
        except OSError:
            return b""
        self._used.add(path)
        return data

    def close_unused(self) -> None:
        """Close the files that were not read since the previous call."""
        for path in self._descriptors.keys() - self._used:
            os.close(self._descriptors.pop(path))
        self._used = set()


def figure(text: bytes, name: str) -> int:
    """Return the figure on the line that begins with `name`, or 0. One in kB comes in bytes."""
    found = re.search(rb"\n%s:?\s+(\d+)( kB)?" % name.encode(), b"\n" + text)
    return int(found[1]) * (1024 if found[2] else 1) if found else 0


def cgroups(root: Path = Path("/")) -> list[Cgroup]:
    """Return this process's memory cgroup and those above it, innermost first."""
    found = []
    for line in os.fsdecode(read_file(f"{root}/proc/self/cgroup")).splitlines():
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or "memory" in controllers.split(","):
            files, own = _V1 if controllers else _V2, Path(name.lstrip("/"))
            found += [Cgroup(root / files.mount / level, files) for level in (own, *own.parents)]
    return [group for group in found if os.path.isdir(group.folder)]


def kills_file(groups: list[Cgroup]) -> str:
    """Return the file that counts the processes of our cgroup that were killed for memory."""
    paths = (str(group.folder / group.files.events) for group in groups)
    return next(filter(os.path.isfile, paths), "")


class KillCounter:
    """Follows the counter in a `kills_file`. Call `recent` every few seconds."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._counts: deque[tuple[float, int]] = deque()  # the counter's recent values, by time

    def recent(self) -> int:
        """Return how many processes the kernel has killed for memory in about the last minute."""
        if not (self._path and (text := read_file(self._path))):
            return 0
        now, counts = time.monotonic(), self._counts
        counts.append((now, figure(text, "oom_kill")))
        while len(counts) > 1 and now - counts[1][0] > _RECENT_SECONDS:
            counts.popleft()
        return max(0, counts[-1][1] - counts[0][1])


def limit_of(group: Cgroup, read: Reader = read_file) -> int | None:
    text = read(f"{group.folder}/{group.files.limit}").strip()
    # Version 2 writes "max" for no limit, and version 1 a number just below 2**63.
    return int(text) if text.isdigit() and int(text) < 2**62 else None


def tightest_limit(meminfo: bytes, groups: list[Cgroup], read: Reader) -> Limit:
    """Return the limit that has the least room left: a cgroup's, or the node's RAM."""
    total = figure(meminfo, "MemTotal")
    limits = [Limit(total - figure(meminfo, "MemAvailable"), total, False)]
    for group in groups:
        limit, usage = limit_of(group, read), read(f"{group.folder}/{group.files.usage}").strip()
        stat = read(f"{group.folder}/memory.stat")
        if limit and usage.isdigit() and stat:
            cache = sum(figure(stat, name) for name in group.files.reclaimable)
            limits.append(Limit(max(0, int(usage) - cache), limit, True))
    return min(limits, key=lambda each: each.limit - each.used)
