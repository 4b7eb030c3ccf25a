"""Recognizes communication kernels by their timing, for libraries whose names we do not know.

On two ranks, such a kernel begins at different times and ends at the same time. A kernel that
computes does the opposite. Times count from the start of each rank's step, so clocks need not
agree.
"""

import itertools
import zlib
from collections.abc import Sequence

import numpy as np

from megatron.hotpath.analysis.sources.traces.intervals import Rows, Times
from megatron.hotpath.analysis.sources.traces.names import Kind
from megatron.hotpath.analysis.sources.traces.summary import RankSummary
from megatron.hotpath.analysis.sources.traces.table import Trace

_STEPS, _EACH = 3, 8  # how many of the last steps are sampled, and calls of each kernel in each
_ROW = np.dtype([("key", "u8"), ("start", "f4"), ("end", "f4"), ("weight", "f4")])
_SHARE = 0.01  # a rank must have waited in the kernel for this share of the step


def sample(trace: Trace, numbers: Sequence[int], launched: Sequence[Rows], start: Times) -> Rows:
    """Return a sample of each compute kernel's calls in the last steps.

    A call's key is made from the kernel's name and the call's position, so it is the same on all
    ranks that call the kernel equally often.
    """
    found = [np.empty(0, _ROW)]
    for number, events, began in list(zip(numbers, launched, start, strict=True))[-_STEPS:]:
        events = events.compress(trace.are(events, Kind.COMPUTE))
        events = events.take(np.argsort(events["name"], kind="stable"))
        for name, first, count in zip(*np.unique(events["name"], True, False, True), strict=True):
            places = np.unique(np.arange(_EACH) * count // _EACH)
            rows, chosen = np.empty(len(places), _ROW), events[first + places]
            where = zlib.crc32(f"{number} {count}".encode()) & ~0xFF
            rows["key"] = _name_hash(trace.names[name]) << 32 | where
            rows["key"] += np.arange(len(places), dtype=np.uint64)
            rows["start"], rows["end"] = chosen["start"] - began, chosen["end"] - began
            rows["weight"] = count / len(places)
            found.append(rows)
    return np.concatenate(found)


def find(summaries: Sequence[RankSummary]) -> frozenset[int]:
    """Return the name hashes of the kernels that behave like communication.

    Each rank is compared with the next, because the ranks of a group are mostly neighbours.
    """
    found: set[int] = set()
    for one, other in itertools.pairwise(summaries):
        keys, *places = np.intersect1d(
            one.kernel_sample["key"], other.kernel_sample["key"], return_indices=True
        )
        a, b = one.kernel_sample[places[0]], other.kernel_sample[places[1]]
        late, apart = a["start"] - b["start"], a["end"] - b["end"]
        differs = abs(late - apart) * a["weight"]
        together = (abs(apart) <= 0.15 * abs(late)) & (differs > 0)
        codes, kernel = np.unique(keys >> 32, return_inverse=True)
        # Compute kernels on two stages may end together by chance, but their other calls then end
        # far apart.
        against = np.fmax(differs, abs(apart) * a["weight"]) * ~together
        calls, waited, others = (
            np.bincount(kernel, each, len(codes))
            for each in (together, differs * together, against)
        )
        steps_us = sum(step.elapsed_us for step in one.steps[-_STEPS:])
        found |= set(
            codes[(calls > 1) & (waited >= np.fmax(3 * others, _SHARE * steps_us))].tolist()
        )
    return frozenset(found)


def mark(trace: Trace, codes: frozenset[int]) -> None:
    """Reclassify the kernels that `find` returned as communication, with a warning for each."""
    for name in np.flatnonzero(trace.kinds == Kind.COMPUTE.value) if codes else ():
        if _name_hash(text := trace.names[name]) in codes:
            trace.kinds[name] = Kind.COMM.value
            trace.warnings.append(
                f"{text[:100]} counts as communication, since ranks enter it at different times "
                "and leave it together"
            )


def _name_hash(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace"))
