"""Reads the kernel's counters for the threads that run the step, from the writer's thread.

The counters are per thread, so that a checkpoint or a log that is written in the background does
not count as the step's.
"""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_TASKS = Path("/proc/self/task")
_US_PER_TICK = 1_000_000 // os.sysconf("SC_CLK_TCK")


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
        self._threads: set[int] = set()
        self._files: list[tuple[int, Callable[[bytes], dict[str, int]], dict[str, int]]] = []
        self.follow(training_thread)

    def follow_autograd(self, gpu: int) -> None:
        """Count autograd's thread for that GPU too. torch starts it in the first backward pass."""
        for name in _TASKS.glob("*/comm"):
            with suppress(OSError):
                if name.read_bytes().strip() == f"pt_autograd_{gpu}".encode():
                    self.follow(int(name.parent.name))

    def since_last_call(self) -> Counter[str]:
        """Return by how much each counter has grown since the previous call."""
        grown: Counter[str] = Counter()
        for fd, parse, last in self._files[:]:
            try:
                now = parse(os.pread(fd, 1024, 0))
            except (OSError, ValueError, IndexError):
                self._files.remove((fd, parse, last))  # the thread has ended
                os.close(fd)
                continue
            for name, value in now.items():
                grown[name] += max(0, value - last[name])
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
