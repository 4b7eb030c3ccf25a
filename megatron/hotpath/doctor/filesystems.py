"""What a metadata call costs where the code and the data are. Nothing is written."""

import os
import statistics
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron.hotpath.base.errors import UsageError

_CALLS = 200
_SECONDS = 1.0  # for each kind of call, so that a slow filesystem does not slow us


@dataclass(frozen=True)
class Cost:
    holds: str
    path: str
    type: str
    stat_us: float  # the median, on one file over and over, as a step would
    worst_stat_us: float
    lookup_us: float  # of a name never seen, which a client's cache cannot answer


def data_files(words: Sequence[str]) -> list[Path]:
    """From --data-path as Megatron takes it, weights and all; files and folders do too."""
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


def _type(path: str) -> str:
    try:
        from megatron.hotpath.storage.machine import mounts_of
    except ImportError:  # no psutil, which is reported as a problem of its own
        return "unknown"
    return mounts_of([path])[0].type


def measure(holds: str, path: Path) -> Cost:
    name = os.path.abspath(path)
    unseen = os.path.join(name if path.is_dir() else os.path.dirname(name), uuid.uuid4().hex)
    stats = _microseconds(lambda _: os.stat(name))
    lookups = _microseconds(lambda index: os.access(f"{unseen}{index}", os.F_OK))
    median = statistics.median
    return Cost(holds, name, _type(name), median(stats), max(stats), median(lookups))
