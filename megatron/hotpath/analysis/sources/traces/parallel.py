"""Summarize several files at once, with progress on stderr."""

import multiprocessing
from collections.abc import Callable, Mapping
from pathlib import Path

from megatron.hotpath.analysis.sources.traces.kinds_of_file import summarize_file
from megatron.hotpath.analysis.sources.traces.model import RankSummary
from megatron.hotpath.analysis.sources.traces.reader import BadTraceError
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.progress import byte_progress
from megatron.hotpath.base.workers import map_in_order, stop_if_unwanted, worker_count

_MAX_WORKERS = 8  # each holds one trace, and login nodes are shared

type _Result = list[RankSummary] | str


def summarize_all(files: Mapping[Path, bool], comm: frozenset[int]) -> list[_Result]:
    """The ranks in each file, or why there are none. A bad file that the user named is an error."""
    paths = list(files)
    workers = worker_count(min(len(paths), _MAX_WORKERS))
    bytes_read = multiprocessing.RawArray("q", len(paths))

    def work(index: int) -> _Result:
        def on_progress(position: int) -> None:
            stop_if_unwanted()
            bytes_read[index] = position
            if workers == 1:
                show(sum(bytes_read))

        return _attempt(paths[index], files[paths[index]], on_progress, comm)

    with byte_progress("Reading traces", sum(path.stat().st_size for path in paths)) as show:
        if workers == 1:
            return list(map(work, range(len(paths))))
        return list(map_in_order(work, range(len(paths)), workers, lambda: show(sum(bytes_read))))


def _attempt(
    path: Path, named: bool, on_progress: Callable[[int], None], comm: frozenset[int]
) -> _Result:
    try:
        return summarize_file(path, on_progress, comm)
    except BadTraceError as error:
        problem = f"{path} {error}"
    except OSError as error:
        problem = f"{path} cannot be read: {error.strerror}"
    if named:
        raise UsageError(problem)
    return problem
