"""Check one node's page cache around an epoch, and decide whether its reads came from storage."""

import enum
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from megatron.hotpath.base.text import format_size
from megatron.hotpath.storage import page_cache
from megatron.hotpath.storage.machine import Mount, mounts_of

_CACHED_SHARE_LIMIT = 0.01  # the share of each file, and so of its reads, that may be cached
_ATTEMPTS = 3  # to evict, because read-ahead that is still in flight survives an eviction
_MAX_REASONS = 3  # of each kind: a blend can have thousands of files, and every rank gets these
_MIN_COUNTED_SHARE = 0.8  # of the bytes known to be read, the share that the counter must show


@dataclass
class CacheState:
    """What one node has cached of the dataset at one moment. The lists hold sentences."""

    resident_bytes: int | None = 0  # None if the kernel would not say for some file
    cached: list[str] = field(default_factory=list)  # evidence of data in memory
    doubts: list[str] = field(default_factory=list)  # why more may be cached than can be seen
    eviction_errors: list[str] = field(default_factory=list)


def observe(files: Sequence[str], *, evict: bool) -> CacheState:
    """Evict the files if asked, and return what is cached. Errors are recorded, not raised."""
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
        if rest := sentences[_MAX_REASONS:]:
            sentences[_MAX_REASONS:] = [f"and {len(rest)} more like that"]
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
            "run as such a user, or on a dataset of your own from --generate"
        )
    elif resident > _CACHED_SHARE_LIMIT * size:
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
        # Few blocks alone could mean compression, or a filesystem that does not count them.
        few_blocks = stat.st_blocks * 512 < stat.st_size / 2
        return few_blocks and os.lseek(file.fileno(), 0, os.SEEK_HOLE) < stat.st_size


class CacheVerdict(enum.StrEnum):
    """Whether the reads came from storage. The members run from best to worst."""

    COLD = "cold"  # they did
    UNKNOWN = "unknown"
    CONTAMINATED = "contaminated"  # some came from memory


class Judgement(NamedTuple):
    verdict: CacheVerdict
    reasons: list[str]


def worst(verdicts: Iterable[CacheVerdict]) -> CacheVerdict:
    return max(verdicts, key=list(CacheVerdict).index)


@dataclass(frozen=True)
class Evidence:
    """What one node saw before, during and after one epoch."""

    before: CacheState
    after: CacheState
    calibrated: bool  # the kernel's counter of fetched bytes saw a read that was known to be cold
    # The bytes that the loaders asked for, and that the kernel counted as fetched. Both are summed
    # over all nodes that share this kernel, because one node's reads fill the cache for the others.
    asked: int
    counted: int

    @property
    def newly_cached(self) -> int | None:
        if self.before.resident_bytes is None or self.after.resident_bytes is None:
            return None
        return self.after.resident_bytes - self.before.resident_bytes

    @property
    def counter_is_reliable(self) -> bool:
        """Whether the byte counter passed calibration, or agrees with the page cache's growth."""
        if self.calibrated:
            return True
        if self.newly_cached is None or not self.after.resident_bytes:
            return False
        return self.counted >= _MIN_COUNTED_SHARE * self.newly_cached


def judge(evidence: Evidence) -> Judgement:
    """Decide whether one node's reads in one epoch came from storage."""
    before = evidence.before
    cached, doubts = list(before.cached), before.eviction_errors + before.doubts
    if evidence.calibrated and not cached:
        counted = format_size(evidence.counted)
        if evidence.counted < _MIN_COUNTED_SHARE * (evidence.newly_cached or 0):
            cached.append(
                f"{format_size(evidence.newly_cached or 0)} entered the page cache but the loaders "
                f"fetched {counted}: another process was reading the dataset"
            )
        elif evidence.counted < _MIN_COUNTED_SHARE * evidence.asked:
            cached.append(
                f"only {counted} of the {format_size(evidence.asked)} asked for came from storage: "
                "does the blend repeat a small dataset?"
            )
    # If nothing is cached even after an epoch of reading, an empty cache before it proves nothing.
    if not evidence.after.resident_bytes and not doubts and not cached:
        doubts.append(
            "the epoch's reads did not show in the page cache, so the check proves nothing here"
        )
    if cached:
        return Judgement(CacheVerdict.CONTAMINATED, cached + doubts)
    return Judgement(CacheVerdict.UNKNOWN if doubts else CacheVerdict.COLD, doubts)
