"""What one node can show about its cache of the dataset."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from megatron.hotpath.storage import page_cache
from megatron.hotpath.storage.machine import Mount, mounts_of
from megatron.hotpath.storage.sizes import format_size

TOLERATED = 0.01  # of each file, so of the reads that go to it
_ATTEMPTS = 3  # read-ahead still in flight survives an eviction
_NAMED = 3  # a blend can have thousands of files, and this goes to every rank


@dataclass
class CacheState:
    resident_bytes: int | None = 0  # None: the kernel would not say, for some file
    cached: list[str] = field(default_factory=list)  # evidence of data in memory
    doubts: list[str] = field(default_factory=list)  # why there may be more than can be seen
    eviction_errors: list[str] = field(default_factory=list)


def observe(files: Sequence[str], *, evict: bool) -> CacheState:
    """Evict the files if asked, and then see what is cached. A failure is evidence too."""
    state = CacheState()
    mounts = mounts_of(files)
    for attempt in range(_ATTEMPTS if evict else 1):
        time.sleep(0.1 * attempt)
        state = CacheState()
        for path, mount in zip(files, mounts, strict=True):
            if evict:
                try:
                    page_cache.evict(path)
                except OSError as error:
                    state.eviction_errors.append(f"could not evict {path}: {error.strerror}")
            try:
                _inspect(path, mount, state, evicted=evict)
            except OSError as error:
                state.resident_bytes = None
                state.doubts.append(f"could not check {path}: {error.strerror}")
        if not state.cached:
            break
    for sentences in (state.cached, state.doubts, state.eviction_errors):
        sentences[:] = dict.fromkeys(sentences)
        if rest := sentences[_NAMED:]:
            sentences[_NAMED:] = [f"and {len(rest)} more like that"]
    return state


def _inspect(path: str, mount: Mount, state: CacheState, *, evicted: bool) -> None:
    size = os.path.getsize(path)
    resident = size if mount.in_memory else page_cache.resident_bytes(path, stacked=mount.stacked)
    if resident is None or state.resident_bytes is None:
        state.resident_bytes = None
    else:
        state.resident_bytes += resident

    if mount.in_memory:
        state.cached.append(f"{path} is on {mount.type}, which is memory")
    elif resident is None:
        state.doubts.append(
            f"the kernel tells only a user who owns or may write {path} what is cached of it: "
            "run as one, or on a dataset of your own from --generate"
        )
    elif resident > TOLERATED * size:
        why = "after eviction: does a process have it mapped?" if evicted else "(--no-evict)"
        state.cached.append(
            f"{resident / size:.0%} of {path} ({format_size(resident)}) was in the page cache {why}"
        )
    if mount.has_own_cache:
        state.doubts.append(f"this {mount.type} mount can cache where the kernel does not show it")
    if _mostly_holes(path):
        state.doubts.append(f"{path} is sparse, and its holes are never read from storage")


def _mostly_holes(path: str) -> bool:
    with open(path, "rb") as file:
        stat = os.fstat(file.fileno())
        # Few blocks alone could be compression, or a filesystem that does not count them.
        few_blocks = stat.st_blocks * 512 < stat.st_size / 2
        return few_blocks and os.lseek(file.fileno(), 0, os.SEEK_HOLE) < stat.st_size
