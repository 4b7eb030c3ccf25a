"""The thread that makes all of the step record's file calls.

This thread needs the GIL, and between two steps the GPU would sit idle while the training thread
waits to get the GIL back. So between steps it only reads the kernel's counters. It leaves the rest
until the training thread waits at the gate: the all-reduce before the optimizer.
"""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from megatron.hotpath.base import console
from megatron.hotpath.formats.record import COUNTS, Note, Start, Step, file_name
from megatron.hotpath.job.monitors.record import slots
from megatron.hotpath.job.monitors.record.counters import ThreadCounters
from megatron.hotpath.job.monitors.record.lines import FinishedStep, as_entry, notes_on
from megatron.hotpath.job.step import host_gauge, threads

MAX_QUEUED_STEPS = 1024  # a hung file system costs steps of the record, not memory
_CLOSE_SECONDS = 10.0
_AT_THE_GATE, _AFTER_A_GAP, _CLOSING = "at the gate", "after a gap", "closing"
_POLL_SECONDS = (0.005, 0.25)  # the first and the longest pause between two looks at the GPU

# Returns the allocator's counts so far, by the record's names.
type Allocator = Callable[[], dict[str, int]]

# Each is called on this thread with the steps that are about to be written, which may be none.
observers: list[Callable[[Start, list[Step]], None]] = []
_encode_lines = msgspec.json.Encoder().encode_lines


class Writer:
    def __init__(
        self,
        directory: Path | None,
        start: Start,
        allocator: Allocator | None,
        gpu: int | None,
        read_the_gpu: Callable[[], None] | None = None,
    ) -> None:
        """With `read_the_gpu`, a step's line does not wait for the training thread's next step."""
        self._gpu, self._read_the_gpu = gpu, read_the_gpu
        self._last_notes: Sequence[Note] = ()
        self._start = start = msgspec.structs.replace(start, counts=COUNTS)
        path = directory / file_name(start.rank) if directory else Path(os.devnull)
        self._file = _RecordFile(path, start)
        self._allocator = allocator or dict
        self._queue: queue.SimpleQueue[FinishedStep | str] = queue.SimpleQueue()
        self._thread = threads.start("record", self._run, threading.get_native_id())

    def put(self, step: FinishedStep) -> None:
        if self._queue.qsize() < MAX_QUEUED_STEPS:
            self._queue.put(step)
        else:
            self._file.warn("the file system is not keeping up")

    def wake_at_the_gate(self) -> None:
        """Let the thread work now, while the training thread waits for the GPU."""
        if self._queue.empty():
            self._queue.put(_AT_THE_GATE)

    def forget_the_counters(self) -> None:
        """Leave what was counted since the last step out of the next."""
        if self._queue.qsize() < MAX_QUEUED_STEPS:
            self._queue.put(_AFTER_A_GAP)

    def close(self, notes: Sequence[Note] = ()) -> None:
        self._last_notes = notes
        self._queue.put(_CLOSING)
        self._thread.join(_CLOSE_SECONDS)
        if self._thread.is_alive():
            self._file.warn("the file system does not answer")

    def _run(self, training_thread: int) -> None:
        counters = ThreadCounters(training_thread)
        try:
            self._write_steps(counters)
        except Exception as error:  # whatever the error, training goes on
            self._file.warn(repr(error))
        finally:
            counters.close()
            self._file.close()

    def _write_steps(self, counters: ThreadCounters) -> None:
        self._file.append(b"")
        memory = self._allocator()
        counted_retries = memory.get("allocator_retries", 0)
        unwritten: deque[FinishedStep] = deque()
        closing, first, read_at_the_gate = False, True, False
        while not closing:
            batch = self._next_batch(unwritten)
            steps = [step for step in batch if isinstance(step, FinishedStep)]
            closing = _CLOSING in batch

            if batch:
                if _AT_THE_GATE in batch or not read_at_the_gate:
                    memory = self._allocator()
                read_at_the_gate = batch[-1] is _AT_THE_GATE
            if steps:
                if steps[-1].thread:
                    counters.follow(steps[-1].thread)
                grown = counters.since_last_call()
                retries = memory.get("allocator_retries", 0)
                grown["allocator_retries"] = max(0, retries - counted_retries)
                counted_retries = retries
                # If steps have queued up, share the counts evenly among them.
                for i, step in enumerate(steps):
                    share = {name: (n + i) // len(steps) for name, n in grown.items()}
                    step.counted = memory | _host_counts() | share
                if first and self._gpu is not None:
                    counters.follow_autograd(self._gpu)
                    first = False
            if batch[-1:] == [_AFTER_A_GAP]:
                counters.since_last_call()
                counted_retries = memory.get("allocator_retries", 0)

            unwritten += steps
            if self._read_the_gpu and steps and steps[-1].awaits_device:
                self._read_the_gpu()
            entries: list[Step] = []
            notes: list[Note] = []
            while unwritten and (closing or not unwritten[0].awaits_device):
                entries.append(entry := as_entry(step := unwritten.popleft(), self._start))
                if step.notes or entry.host_us[slots.CHECKPOINT]:
                    notes += notes_on(step, entry, self._start)
            for observe in observers:
                observe(self._start, entries)
            if entries:
                self._file.append(_encode_lines([*entries, *notes]))
        self._file.append(_encode_lines(self._last_notes))

    def _next_batch(self, unwritten: deque[FinishedStep]) -> list[FinishedStep | str]:
        """Wait for the training thread, or until the GPU's times of an unwritten step are read."""
        pause, longest = _POLL_SECONDS
        while self._read_the_gpu and unwritten:
            if not unwritten[0].awaits_device:
                return []
            try:
                batch = [self._queue.get(timeout=pause)]
                break
            except queue.Empty:
                self._read_the_gpu()
                pause = min(2 * pause, longest)
        else:
            batch = [self._queue.get()]
        while not self._queue.empty():
            batch.append(self._queue.get())
        return batch


def _host_counts() -> dict[str, int]:
    if (sample := host_gauge.latest) is None:
        return {}
    return {
        "host_bytes": sample.own,
        "workers_bytes": sample.workers,
        "host_used_bytes": sample.limit.used,
        "host_limit_bytes": sample.limit.limit,
    }


class _RecordFile:
    """Appends without a buffer, so that a killed job loses nothing.

    A write that fails loses only its own lines.
    """

    def __init__(self, path: Path, start: Start) -> None:
        self._path = path
        self._start_line = msgspec.json.encode(start) + b"\n"
        self._fd: int | None = None
        self._warned = False

    def append(self, lines: bytes) -> None:
        try:
            if self._fd is None:
                self._fd = self._open()
            if self._start_line:
                _write_all(self._fd, self._start_line)
                self._start_line = b""
            _write_all(self._fd, lines)
        except OSError as error:
            self.warn(error.strerror or repr(error))
            self.close()  # the next step tries again, since space may come free

    def warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            with suppress(OSError, ValueError):  # the log may be on the same full disk
                console.warn(
                    f"cannot write the step record {str(self._path)!r}: "
                    f"{reason}. Training goes on, and the record will lack steps."
                )

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            with suppress(OSError):
                os.close(fd)

    def _open(self) -> int:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        fd = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            size = os.fstat(fd).st_size
            if size and os.pread(fd, 1, size - 1) != b"\n":
                os.write(fd, b"\n")  # end the line that a kill or a full disk cut short
        except OSError:
            os.close(fd)
            raise
        return fd


def _write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]
