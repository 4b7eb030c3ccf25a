"""Time metadata calls on the filesystems that hold the code and the data. Nothing is written."""

import os
import statistics
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron.hotpath.base.errors import UsageError

_CALLS = 200
_SECONDS = 1.0  # for each kind of call, so that a slow filesystem does not hold up the command


@dataclass(frozen=True)
class MetadataCost:
    holds: str  # "Megatron", "torch" or "data"
    path: str
    type: str  # of the filesystem
    stat_us: float  # the median for one file, asked for again and again as a training step would
    worst_stat_us: float
    lookup_us: float  # the median for a new name each time, which a client's cache cannot answer


def data_files(words: Sequence[str]) -> list[Path]:
    """Return one path on each filesystem that --data-path names.

    `words` may be prefixes and weights, as Megatron takes them, or any files and folders.
    """
    found = []
    for word in words:
        if path := next((p for p in (f"{word}.idx", word) if os.path.exists(p)), None):
            found.append(Path(path))
        elif not (words[1:] and word.replace(".", "", 1).isdecimal()):
            raise UsageError(f"--data-path: there is neither {word!r} nor {word + '.idx'!r}")
    return list({path.stat().st_dev: path for path in reversed(found)}.values())


def _microseconds(call: Callable[[int], object]) -> list[float]:
    times: list[float] = []
    while len(times) < _CALLS and sum(times) < _SECONDS * 1e6:
        began = time.perf_counter()
        call(len(times))
        times.append((time.perf_counter() - began) * 1e6)
    return times


def _filesystem_type(path: str) -> str:
    try:
        from megatron.hotpath.storage.machine import mounts_of
    except ImportError:  # psutil is missing, which is reported as a problem of its own
        return "unknown"
    return mounts_of([path])[0].type


def measure(holds: str, path: Path) -> MetadataCost:
    name = os.path.abspath(path)
    unseen = os.path.join(name if path.is_dir() else os.path.dirname(name), uuid.uuid4().hex)
    stats = _microseconds(lambda _: os.stat(name))
    lookups = _microseconds(lambda index: os.access(f"{unseen}{index}", os.F_OK))
    median = statistics.median
    return MetadataCost(
        holds, name, _filesystem_type(name), median(stats), max(stats), median(lookups)
    )
