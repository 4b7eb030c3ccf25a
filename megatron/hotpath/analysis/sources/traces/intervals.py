"""Sets of time, stored as sorted intervals that do not touch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.float64]
Rows = NDArray[Any]  # events, with the fields of `table.ROW`


@dataclass(frozen=True)
class Intervals:
    start: Times
    end: Times

    @classmethod
    def union(cls, start: Times, end: Times) -> "Intervals":
        if not len(start):
            return cls(start, end)
        order = np.argsort(start, kind="stable")
        start, reach = start[order], np.maximum.accumulate(end[order])
        breaks = start[1:] > reach[:-1]
        return cls(start[np.append(True, breaks)], reach[np.append(breaks, True)])

    @classmethod
    def of(cls, rows: Rows) -> "Intervals":
        return cls.union(rows["start"], rows["end"])

    @classmethod
    def merge(cls, parts: Sequence["Intervals"], bridging: float = 0.0) -> "Intervals":
        """Return the union of the parts, with gaps of up to `bridging` filled in."""
        start = np.concatenate([np.empty(0), *(part.start for part in parts)])
        end = np.concatenate([np.empty(0), *(part.end for part in parts)])
        merged = cls.union(start, end + bridging)
        return cls(merged.start, merged.end - bridging)

    @property
    def total(self) -> float:
        return float((self.end - self.start).sum())

    def gaps(self) -> "Intervals":
        return Intervals(self.end[:-1], self.start[1:])

    def without(self, other: "Intervals") -> "Intervals":
        edges = np.unique(np.concatenate([self.start, self.end, other.start, other.end]))
        middle = (edges[:-1] + edges[1:]) / 2
        kept = self.holds(middle) & ~other.holds(middle)
        return Intervals.union(edges[:-1][kept], edges[1:][kept])

    def within(self, start: Times, end: Times) -> Times:
        """Return how much of this set lies in each of the given intervals."""
        return self._before(end) - self._before(start)

    def holds(self, times: Times) -> NDArray[np.bool_]:
        last = np.searchsorted(self.start, times, side="right") - 1
        return np.asarray(times <= np.append(self.end, -np.inf)[last])

    def overlap(self, other: "Intervals") -> float:
        return float(self.within(other.start, other.end).sum())

    @cached_property
    def _running_total(self) -> Times:
        return np.cumsum(self.end - self.start)

    def _before(self, times: Times) -> Times:
        """Return how much of this set lies before each time."""
        if not len(self.start):
            return np.zeros(len(times))
        last = np.searchsorted(self.start, times, side="right") - 1
        unspent = np.maximum(self.end[last] - times, 0)
        return np.where(last >= 0, self._running_total[last] - unspent, 0)
