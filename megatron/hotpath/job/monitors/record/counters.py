"""Reads the kernel's counters for the threads that run the step, from the writer's thread.

The counters are per thread, so that a checkpoint or a log that is written in the background does
not count as the step's.
"""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_TASKS = Path("/proc/self/task")
_US_PER_TICK = 1_000_000 // os.sysconf("SC_CLK_TCK")

# `os.pread` gives the GIL up, and getting it back from the training thread can take 5 ms each time.
# These files are in memory, so a read never blocks.
_pread = ctypes.PyDLL(None).pread
_pread.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int64


def _io(text: bytes) -> dict[str, int]:
    words = text.split()
    return {
        "read_bytes": int(words[1]),
        "write_bytes": int(words[3]),
        "read_calls": int(words[5]),
        "write_calls": int(words[7]),
        "storage_bytes": int(words[9]),
        "dirtied_bytes": int(words[11]),
    }


def _stat(text: bytes) -> dict[str, int]:
    words = text.rpartition(b")")[2].split(maxsplit=13)  # the thread's name may hold spaces
    return {
        "minor_faults": int(words[7]),
        "major_faults": int(words[9]),
        "kernel_us": int(words[12]) * _US_PER_TICK,
    }


def _schedstat(text: bytes) -> dict[str, int]:
    running, queueing, _ = text.split()
    return {"cpu_us": int(running) // 1000, "cpu_wait_us": int(queueing) // 1000}


_PARSERS = {"io": _io, "stat": _stat, "schedstat": _schedstat}


class ThreadCounters:
    def __init__(self, training_thread: int) -> None:
        self._buffer = ctypes.create_string_buffer(1024)
        self._threads: set[int] = set()
        self._files: list[tuple[int, Callable[[bytes], dict[str, int]], dict[str, int]]] = []
        self.follow(training_thread)

    def follow_autograd(self, gpu: int) -> None:
        """Count autograd's thread for that GPU too. torch starts it in the first backward pass."""
        for name in _TASKS.glob("*/comm"):
            with suppress(OSError):
                if name.read_bytes().strip() == f"pt_autograd_{gpu}".encode():
                    self.follow(int(name.parent.name))

    def since_last_call(self) -> dict[str, int]:
        """Return by how much each counter has grown since the previous call."""
        grown: dict[str, int] = {}
        for fd, parse, last in self._files[:]:
            size = _pread(fd, self._buffer, len(self._buffer), 0)
            try:
                now = parse(self._buffer.raw[: max(0, size)])
            except (ValueError, IndexError):
                self._files.remove((fd, parse, last))  # the thread has ended
                os.close(fd)
                continue
            for name, value in now.items():
                grown[name] = grown.get(name, 0) + max(0, value - last[name])
            last.update(now)
        return grown

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop()[0])

    def follow(self, thread: int) -> None:
        if thread in self._threads:
            return
        self._threads.add(thread)
        for name, parse in _PARSERS.items():
            path = _TASKS / str(thread) / name
            with suppress(OSError, ValueError, IndexError):  # not every kernel keeps all three
                first = parse(path.read_bytes())
                self._files.append((os.open(path, os.O_RDONLY), parse, first))
