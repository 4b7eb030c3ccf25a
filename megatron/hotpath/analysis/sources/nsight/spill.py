"""Keeps each process's events in a temporary file, to be read back by time."""

from collections import defaultdict
from typing import IO

import numpy as np

from megatron.hotpath.analysis.sources.traces.intervals import Rows, Times
from megatron.hotpath.analysis.sources.traces.table import ROW

_SAMPLE_EVERY = 1000


class Spill:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size = file, 0
        # For each block: its offset in the file, its length, and every thousandth event's start.
        self._blocks: dict[int, list[tuple[int, int, Times]]] = defaultdict(list)

    def add(self, process: int, rows: Rows) -> None:
        rows = rows.take(np.argsort(rows["start"], kind="stable"))
        self._blocks[process].append((self._size, len(rows), rows["start"][::_SAMPLE_EVERY].copy()))
        self._size += self._file.write(rows.tobytes())

    def edges(self, process: int, events: int) -> Times:
        """Return times that divide a process's events into parts of about `events` each."""
        samples = np.sort(np.concatenate([sample for *_, sample in self._blocks[process]]))
        every = max(1, events // _SAMPLE_EVERY)
        return samples[every::every]

    def between(self, process: int, start: float, end: float) -> list[Rows]:
        """Return the process's events that start from `start` and before `end`, in blocks."""
        found = []
        for offset, length, sample in self._blocks[process]:
            first, last = np.searchsorted(sample, [start, end]) * _SAMPLE_EVERY
            first, last = max(0, first - _SAMPLE_EVERY), min(length, last)
            self._file.seek(offset + first * ROW.itemsize)
            rows = np.frombuffer(self._file.read((last - first) * ROW.itemsize), ROW)
            if (wanted := (start <= rows["start"]) & (rows["start"] < end)).any():
                found.append(rows.compress(wanted))
        return found
