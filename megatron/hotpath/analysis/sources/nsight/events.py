"""Reads the tables of an export into the events of each process."""

import functools
import itertools
import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from megatron.hotpath.analysis.sources.nsight.spill import Spill
from megatron.hotpath.analysis.sources.traces.intervals import Rows
from megatron.hotpath.analysis.sources.traces.names import Kind
from megatron.hotpath.analysis.sources.traces.reader import BadTraceError
from megatron.hotpath.analysis.sources.traces.table import IGNORED, NO_LINK, ROW, Memo, Names, Trace
from megatron.hotpath.base.text import counted

PART_EVENTS = 1_000_000  # about this many events are in memory at once
_BLOCK = 50_000
_ID = 0xFFFFFF  # a global id ends with the process's and the thread's, of 24 bits each
_STEP_MARKS = (Kind.ITERATION, Kind.PROFILER_STEP, Kind.TRAIN_STEP)  # the outermost first


class _Table(NamedTuple):
    category: str  # as in a PyTorch trace
    owner: str
    name: str  # text, or a number in StringIds. A column in braces may be absent
    where: str = "1"


_CUDA = "CUPTI_ACTIVITY_KIND_"
_TABLES = {
    f"{_CUDA}KERNEL": _Table("kernel", "globalPid", "coalesce({demangledName}, {shortName})"),
    f"{_CUDA}GRAPH_TRACE": _Table("kernel", "globalPid", "'CUDA graph'"),
    f"{_CUDA}MEMSET": _Table("memset", "globalPid", "'Memset'"),
    f"{_CUDA}MEMCPY": _Table(
        "memcpy",
        "globalPid",
        "CASE WHEN {copyKind} = 2 AND {dstKind} = 0 "
        "THEN 'Memcpy DtoH (Device -> Pageable)' ELSE 'Memcpy' END",
    ),
    f"{_CUDA}RUNTIME": _Table("cuda_runtime", "globalTid", "nameId"),
    # Pushed and started ranges, of NVTX and of its text form.
    "NVTX_EVENTS": _Table(
        "user_annotation",
        "globalTid",
        "coalesce({text}, {textId})",
        "eventType IN (59, 60, 70, 71)",
    ),
    "OSRT_API": _Table("os", "globalTid", "nameId"),
}
_VERSION = re.compile(r"(_ptsz|_ptds)?_v\d{4,}$")
_VARIABLES = {"rank": ("RANK", "SLURM_PROCID"), "world_size": ("WORLD_SIZE", "SLURM_NTASKS")}


class Export:
    def __init__(
        self, database: sqlite3.Connection, spill: Spill, on_progress: Callable[[float], None]
    ) -> None:
        database.text_factory = functools.partial(str, errors="replace")
        self._database, self._spill, self._names = database, spill, Names()
        self._threads: dict[int, int] = {}
        self._kinds: dict[int, int] = defaultdict(int)  # by process, the bits of all its events
        self._marks: dict[int, list[Rows]] = defaultdict(list)
        self._untimed: dict[int, int] = defaultdict(int)
        listed = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        self._tables = {name for (name,) in listed}
        if "StringIds" not in self._tables:
            raise BadTraceError("is an SQLite database, but no Nsight Systems export")
        sizes = {
            name: database.execute(f"SELECT max(rowid) FROM {name}").fetchone()[0] or 0
            for name in _TABLES
            if name in self._tables
        }
        done = 0
        for name in sizes:
            for count in self._read(name, _TABLES[name]):
                done += count
                on_progress(min(1, done / max(1, sum(sizes.values()))))
        self._shows_files = bool(sizes.get("OSRT_API"))
        self.processes = self._ranks()
        self._job = self._launched_as() if len(self.processes) == 1 else {}

    def parts(self, process: int) -> Iterator[Trace]:
        """Yield a process's events as consecutive traces, never splitting a step between two."""
        edges = self._spill.edges(process, PART_EVENTS)
        kinds = np.array(self._names.kinds, np.int64)
        marks = np.concatenate([np.empty(0, ROW), *self._marks[process]])
        outermost = next((kind for kind in _STEP_MARKS if self._kinds[process] & kind), Kind(0))
        marks = np.sort(marks.compress(kinds[marks["name"]] & outermost.value != 0), order="start")
        if len(marks):
            within = (marks["start"][0] <= edges) & (edges <= marks["end"][-1])
            edges[within] = marks["start"][
                np.searchsorted(marks["start"], edges[within], "right") - 1
            ]
        threads = [(str(owner >> 24 & _ID), str(owner & _ID)) for owner in self._threads]
        untimed = self._untimed[process]
        warnings = [f"skipped {counted(untimed, 'event')} with no usable time"] if untimed else []
        for start, end in itertools.pairwise([-np.inf, *np.unique(edges), np.inf]):
            if blocks := self._spill.between(process, start, end):
                rows = np.concatenate(blocks)
                blocks.clear()
                present = np.bincount(rows["name"], minlength=len(kinds)) > 0
                yield Trace(
                    [rows],
                    self._names.texts,
                    kinds * present,
                    threads,
                    [],
                    self._job,
                    warnings.copy(),
                    shows_files=self._shows_files,
                    steps_before=int(np.searchsorted(marks["start"], start)),
                )

    def _read(self, table: str, source: _Table) -> Iterator[int]:
        """Copy a table's events to the spill file, and yield the size of each block."""
        listed = self._database.execute(f"PRAGMA table_info({table})")
        columns = defaultdict(lambda: "NULL", {column[1]: column[1] for column in listed})
        numbers = (
            f"CAST(coalesce({column}, {NO_LINK}) AS INTEGER)"
            for column in ("start", "end", source.owner, columns["correlationId"])
        )
        wanted_columns = ", ".join([source.name.format_map(columns), *numbers])
        cursor = self._database.execute(
            f"SELECT {wanted_columns} FROM {table} WHERE {source.where}"
        )
        names = Memo(lambda name: self._names.number((source.category, self._text(name))))
        threads = Memo(lambda owner: self._threads.setdefault(owner, len(self._threads)))
        while block := cursor.fetchmany(_BLOCK):
            found = np.array(
                block, [("name", "O"), *((n, "i8") for n in ("start", "end", "owner", "link"))]
            )
            rows = np.empty(len(block), ROW)
            rows["start"], rows["end"] = found["start"] / 1000, found["end"] / 1000
            rows["link"] = np.where(found["link"] < 0, NO_LINK, found["link"] & 0x7FFFFFFF)
            rows["name"] = list(map(names.__getitem__, found["name"]))
            rows["thread"] = list(map(threads.__getitem__, found["owner"].tolist()))
            wanted = rows["name"] != IGNORED
            self._add(rows.compress(wanted), found["owner"][wanted] >> 24)
            yield len(block)

    def _add(self, rows: Rows, processes: np.ndarray) -> None:
        kinds = np.array(self._names.kinds, np.int64)[rows["name"]]
        # A range that was open when the capture stopped has no end, and a lost time is 0.
        timed = (rows["end"] >= rows["start"]) & (rows["end"] > 0)
        timed &= (rows["start"] > 0) | (kinds & Kind.DEVICE.value == 0)
        for process in np.unique(processes).tolist():
            in_process = processes == process
            self._untimed[process] += int(
                (in_process & ~timed & (kinds & Kind.OPERATOR.value == 0)).sum()
            )
            if (in_process := in_process & timed).any():
                self._kinds[process] |= int(np.bitwise_or.reduce(kinds[in_process]))
                self._marks[process].append(
                    rows.compress(in_process & (kinds & sum(_STEP_MARKS) != 0))
                )
                self._spill.add(process, rows.compress(in_process))

    def _text(self, name: Any) -> str:
        if isinstance(name, int):
            row = self._database.execute(
                "SELECT value FROM StringIds WHERE id = ?", [name]
            ).fetchone()
            return _VERSION.sub("", str(row[0])) if row else ""
        return str(name or "")

    def _ranks(self) -> list[int]:
        """Return the processes that are ranks, without the launcher or the loaders' workers.

        They are sorted by process id, because torchrun starts the ranks in order.
        """
        for sign in (Kind.DEVICE | sum(_STEP_MARKS), Kind.HOST):
            if found := sorted(process for process, kinds in self._kinds.items() if kinds & sign):
                return found
        raise BadTraceError(
            "is an Nsight Systems export with no CUDA or NVTX event: record with "
            "--trace=cuda,nvtx,osrt"
        )

    def _launched_as(self) -> dict[str, str]:
        """Return the rank and world size from the environment of the command that nsys ran."""
        if "META_DATA_CAPTURE" not in self._tables:
            return {}
        rows = self._database.execute(
            "SELECT value FROM META_DATA_CAPTURE WHERE name LIKE '%ENVIRONMENT_VARIABLE'"
        )
        pairs = (str(value).partition("=") for (value,) in rows)
        variables = {name: value.strip('"') for name, _, value in pairs}
        return {
            key: variables[name]
            for key, names in _VARIABLES.items()
            for name in reversed(names)
            if name in variables
        }
