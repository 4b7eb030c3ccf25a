"""Summarize several files at once, with progress on stderr."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from megatron.hotpath.analysis.traces.model import RankSummary
from megatron.hotpath.analysis.traces.reader import BadTraceError
from megatron.hotpath.analysis.traces.summary import summarize
from megatron.hotpath.errors import HotpathError, UsageError
from megatron.hotpath.workers import follow_parent

MAX_WORKERS = 8  # each holds one trace, and login nodes are shared
QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_LOG_LINES = 10.0

_shared: Any = None  # in a worker: bytes read of each file, then a flag that asks it to stop


def summarize_all(files: Mapping[Path, bool]) -> list[RankSummary | str]:
    """A summary of each file, or why there is none. A bad file that the user named is an error."""
    progress = _Progress(sum(path.stat().st_size for path in files))
    workers = min(len(files), len(os.sched_getaffinity(0)), MAX_WORKERS)
    try:
        if workers > 1:
            return _in_processes(files, workers, progress)
        results = []
        for path, named in files.items():
            results.append(_attempt(path, named, progress.show))
            progress.finished_bytes += path.stat().st_size
        return results
    finally:
        progress.clear()


def _attempt(path: Path, named: bool, on_progress: Callable[[int], None]) -> RankSummary | str:
    try:
        return summarize(path, on_progress)
    except BadTraceError as error:
        problem = f"{path} {error}"
    except OSError as error:
        problem = f"{path} cannot be read: {error.strerror}"
    if named:
        raise UsageError(problem)
    return problem


def _in_processes(
    files: Mapping[Path, bool], workers: int, progress: "_Progress"
) -> list[RankSummary | str]:
    context = multiprocessing.get_context("fork")  # a fresh interpreter costs more than most files
    shared = context.RawArray("q", len(files) + 1)
    with ProcessPoolExecutor(workers, context, _start_worker, (shared,)) as pool:
        try:
            futures = [pool.submit(_work, i, *file) for i, file in enumerate(files.items())]
            pending = set(futures)
            while pending:
                done, pending = wait(pending, 0.2, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                progress.show(sum(shared))
            return [future.result() for future in futures]
        except BrokenProcessPool:
            raise HotpathError(
                "a reader was killed, perhaps for want of memory; give fewer files at a time"
            ) from None
        finally:
            shared[-1] = 1
            pool.shutdown(cancel_futures=True)


def _start_worker(shared: Any) -> None:
    global _shared
    _shared = shared
    follow_parent()


def _work(index: int, path: Path, named: bool) -> RankSummary | str:
    def on_progress(position: int) -> None:
        if _shared[-1]:
            raise HotpathError("stopped")
        _shared[index] = position

    return _attempt(path, named, on_progress)


class _Progress:
    """One line that is rewritten on a terminal, and a line now and then in a log."""

    def __init__(self, total_bytes: int) -> None:
        self.finished_bytes = 0
        self._total_bytes = total_bytes
        self._terminal = sys.stderr.isatty()
        self._due = time.monotonic() + QUIET_SECONDS
        self._shown = False

    def show(self, position: int) -> None:
        if time.monotonic() < self._due or not self._total_bytes:
            return
        self._due = time.monotonic() + (0.2 if self._terminal else _SECONDS_BETWEEN_LOG_LINES)
        self._shown = True
        share = min(1.0, (self.finished_bytes + position) / self._total_bytes)
        line = f"Reading traces: {share:.0%} of {self._total_bytes / 1e6:,.0f} MB"
        print(line, end="\r" if self._terminal else "\n", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._shown and self._terminal:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
