"""Reads a file by what it holds, and names those that are often taken for a trace."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from megatron.hotpath.analysis.sources.traces import unnamed
from megatron.hotpath.analysis.sources.traces.model import RankSummary
from megatron.hotpath.analysis.sources.traces.reader import BadTraceError
from megatron.hotpath.analysis.sources.traces.summary import rank_in_name, summarize
from megatron.hotpath.analysis.sources.traces.table import Trace, load

_HEAD_BYTES = 1 << 20
_SQLITE, _NSIGHT_REPORT = b"SQLite format 3\0", b"NVIDIA Tegra Profiler Report"
_OTHERS = {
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


def summarize_file(
    path: Path,
    on_progress: Callable[[int], None] = lambda _: None,
    comm: frozenset[int] = frozenset(),
) -> list[RankSummary]:
    """One for each rank in it. `comm` is from `unnamed.find`."""

    def one(trace: Trace) -> RankSummary:
        unnamed.mark(trace, comm)
        return summarize(trace, path)

    head = b""
    if path.is_file():  # a pipe can be read only once
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    is_report = head.startswith(_NSIGHT_REPORT) or path.suffix in (".nsys-rep", ".qdrep")
    if head.startswith(_SQLITE) or is_report:
        from megatron.hotpath.analysis.sources.traces import nsight

        exported = nsight.exported if not head.startswith(_SQLITE) else contextlib.nullcontext
        with exported(path) as database:
            summaries = nsight.summarize_processes(database, one, on_progress)
    else:
        try:
            summaries = [one(load(path, on_progress))]
        except BadTraceError:
            for pattern, what in _OTHERS.items():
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
