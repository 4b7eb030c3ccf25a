"""Tells communication kernels by how they behave, for libraries whose names we do not know.

On two ranks, such a kernel begins at different times and ends at the same. A kernel that computes
does the opposite. Times count from the start of each rank's step, so clocks need not agree.
"""

import itertools
import zlib
from collections.abc import Sequence

import numpy as np

from megatron.hotpath.analysis.sources.traces.intervals import Rows, Times
from megatron.hotpath.analysis.sources.traces.model import RankSummary
from megatron.hotpath.analysis.sources.traces.names import Kind
from megatron.hotpath.analysis.sources.traces.table import Trace

_STEPS, _EACH = 3, 8  # sampled: the last steps, and calls of each kernel in each
_ROW = np.dtype([("key", "u8"), ("start", "f4"), ("end", "f4"), ("weight", "f4")])
_SHARE = 0.01  # of the step, that one rank must have waited in it


def sample(trace: Trace, numbers: Sequence[int], launched: Sequence[Rows], start: Times) -> Rows:
    """A call's key is the same on all ranks that make as many calls: the name, then its place."""
    found = [np.empty(0, _ROW)]
    for number, events, began in list(zip(numbers, launched, start, strict=True))[-_STEPS:]:
        events = events.compress(trace.are(events, Kind.COMPUTE))
        events = events.take(np.argsort(events["name"], kind="stable"))
        for name, first, count in zip(*np.unique(events["name"], True, False, True), strict=True):
            places = np.unique(np.arange(_EACH) * count // _EACH)
            rows, chosen = np.empty(len(places), _ROW), events[first + places]
            where = zlib.crc32(f"{number} {count}".encode()) & ~0xFF
            rows["key"] = _code(trace.names[name]) << 32 | where
            rows["key"] += np.arange(len(places), dtype=np.uint64)
            rows["start"], rows["end"] = chosen["start"] - began, chosen["end"] - began
            rows["weight"] = count / len(places)
            found.append(rows)
    return np.concatenate(found)


def find(summaries: Sequence[RankSummary]) -> frozenset[int]:
    """The codes of their names. Ranks of a group are mostly neighbours, so those are compared."""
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
        # Passes of two stages may end together too, but others of them then end far apart.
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
    for name in np.flatnonzero(trace.kinds == Kind.COMPUTE.value) if codes else ():
        if _code(text := trace.names[name]) in codes:
            trace.kinds[name] = Kind.COMM.value
            trace.warnings.append(
                f"{text[:100]} counts as communication, since ranks enter it at different times "
                "and leave it together"
            )


def _code(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace"))
