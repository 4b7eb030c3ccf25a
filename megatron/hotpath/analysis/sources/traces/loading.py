"""Summarizes trace files in parallel, choosing each file's reader by its content."""

import contextlib
import multiprocessing
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from megatron.hotpath.analysis.sources.traces import unknown_comm
from megatron.hotpath.analysis.sources.traces.reader import BadTraceError
from megatron.hotpath.analysis.sources.traces.summarize import rank_in_name, summarize
from megatron.hotpath.analysis.sources.traces.summary import RankSummary
from megatron.hotpath.analysis.sources.traces.table import Trace, load
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.progress import byte_progress
from megatron.hotpath.base.workers import map_in_order, worker_count

_HEAD_BYTES = 1 << 20
_SQLITE, _NSIGHT_REPORT = b"SQLite format 3\0", b"NVIDIA Tegra Profiler Report"
_MISTAKEN_FOR_TRACES = {
    rb"\A[\x80{].*(pg_status|collective_seq_id|nccl_comm_state)": (
        "a flight-recorder dump: use `hotpath status` on its folder"
    ),
    rb"\A[\x80{].*(device_traces|segment_type|segments)": (
        "a CUDA memory snapshot: open it with PyTorch's memory_viz"
    ),
    rb"elapsed time per iteration|-- arguments --|\[hotpath\]|using world size": (
        "a training log: use `hotpath report` on the job's --hotpath-dir or --tensorboard-dir"
    ),
}


_MAX_WORKERS = 8  # each holds one trace, and login nodes are shared

type _Result = list[RankSummary] | str


def summarize_all(files: Mapping[Path, bool], comm_kernels: frozenset[int]) -> list[_Result]:
    """Return, for each file, its ranks' summaries or why it has none. Progress goes to stderr.

    A bad file that the user named is an error. A bad file that was found in a folder is not.
    """
    paths = list(files)
    workers = worker_count(min(len(paths), _MAX_WORKERS))
    bytes_read = multiprocessing.RawArray("q", len(paths))

    def work(index: int) -> _Result:
        def on_progress(position: int) -> None:
            bytes_read[index] = position
            if workers == 1:
                show(sum(bytes_read))

        return _try_file(paths[index], files[paths[index]], on_progress, comm_kernels)

    with byte_progress("Reading traces", sum(path.stat().st_size for path in paths)) as show:
        if workers == 1:
            return list(map(work, range(len(paths))))
        return list(map_in_order(work, range(len(paths)), workers, lambda: show(sum(bytes_read))))


def _try_file(
    path: Path, named: bool, on_progress: Callable[[int], None], comm_kernels: frozenset[int]
) -> _Result:
    try:
        return summarize_file(path, on_progress, comm_kernels)
    except BadTraceError as error:
        problem = f"{path} {error}"
    except OSError as error:
        problem = f"{path} cannot be read: {error.strerror}"
    if named:
        raise UsageError(problem)
    return problem


def summarize_file(
    path: Path,
    on_progress: Callable[[int], None] = lambda _: None,
    comm_kernels: frozenset[int] = frozenset(),
) -> list[RankSummary]:
    """Return a summary for each rank in the file.

    `comm_kernels` comes from `unknown_comm.find`. If the file is something that is often mistaken
    for a trace, the error says what it is.
    """

    def one(trace: Trace) -> RankSummary:
        unknown_comm.mark(trace, comm_kernels)
        return summarize(trace, path)

    head = b""
    if path.is_file():  # a pipe can be read only once
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    is_report = head.startswith(_NSIGHT_REPORT) or path.suffix in (".nsys-rep", ".qdrep")
    if head.startswith(_SQLITE) or is_report:
        from megatron.hotpath.analysis.sources import nsight

        exported = nsight.exported if not head.startswith(_SQLITE) else contextlib.nullcontext
        with exported(path) as database:
            summaries = nsight.summarize_processes(database, one, on_progress)
    else:
        try:
            summaries = [one(load(path, on_progress))]
        except BadTraceError:
            for pattern, what in _MISTAKEN_FOR_TRACES.items():
                if b"traceEvents" not in head and re.search(pattern, head, re.DOTALL):
                    raise BadTraceError(f"is not a profiler trace, but {what}") from None
            raise
    if (
        len(summaries) == 1
        and not summaries[0].rank_known
        and (rank := rank_in_name(path)) is not None
    ):
        return [replace(summaries[0], rank=rank, rank_known=True)]
    return summaries
