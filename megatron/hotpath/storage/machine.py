"""Read this machine's memory limit and mounts."""

import contextlib
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from megatron.hotpath.base import host_memory


@dataclass(frozen=True)
class Mount:
    type: str
    options: tuple[str, ...] = ()

    @property
    def in_memory(self) -> bool:
        return self.type in ("tmpfs", "ramfs", "devtmpfs", "hugetlbfs")

    @property
    def stacked(self) -> bool:
        """Whether a file's cached pages may belong to a file of another filesystem beneath."""
        return self.type in ("overlay", "unknown") or self.type.startswith("fuse")

    @property
    def has_own_cache(self) -> bool:
        """Whether the client caches data outside the page cache.

        That is ZFS's ARC, GPFS's page pool, a FUSE daemon's own cache, or FS-Cache.
        """
        fs_cache = any(option.partition("=")[0] == "fsc" for option in self.options)
        return self.type in ("zfs", "gpfs") or self.type.startswith("fuse") or fs_cache


def mounts_of(paths: Sequence[str]) -> list[Mount]:
    # Of two mounts at one place, the later hides the earlier.
    mounted = {
        Path(entry.mountpoint): Mount(entry.fstype, tuple(entry.opts.split(",")))
        for entry in psutil.disk_partitions(all=True)
    }
    return [
        next((mounted[at] for at in (path, *path.parents) if at in mounted), Mount("unknown"))
        for path in (Path(os.path.realpath(path)) for path in paths)
    ]


def kernel_id() -> str:
    """Return an id that is equal for all processes that share a page cache, even in containers."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return socket.gethostname()


def memory_bytes(root: Path = Path("/")) -> int:
    """Return the most that this process could cache: the RAM, or its lowest cgroup limit."""
    limits = [psutil.virtual_memory().total]
    for group in host_memory.cgroups(root):
        # Above `memory.high`, the kernel drops the cgroup's page cache.
        for name in (group.files.limit, "memory.high"):
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                limits.append(int((group.folder / name).read_text()))
    return int(min(limits))
