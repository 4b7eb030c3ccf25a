"""Reads Nsight Systems exports. One file holds several processes, and may not fit in memory.

An export's rows are in no order. `events` reads them once into a `spill` file. Each process is then
summarized from that file a few steps at a time, and `merge` joins the summaries.
"""

import contextlib
import shlex
import shutil
import sqlite3
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from megatron.hotpath.analysis.sources.nsight.events import Export
from megatron.hotpath.analysis.sources.nsight.merge import merge
from megatron.hotpath.analysis.sources.nsight.spill import Spill
from megatron.hotpath.analysis.sources.traces.reader import BadTraceError
from megatron.hotpath.analysis.sources.traces.summary import RankSummary
from megatron.hotpath.analysis.sources.traces.table import Trace


@contextlib.contextmanager
def exported(report: Path) -> Iterator[Path]:
    """Export an `.nsys-rep` file to a temporary SQLite database with `nsys`, and yield its path."""

    def command(output: Path) -> list[str]:
        return ["nsys", "export", "--type=sqlite", f"--output={output}", str(report.absolute())]

    if not shutil.which("nsys"):
        raise BadTraceError(
            "is an Nsight Systems report, and nsys is not installed here. Export it where it is, "
            f"and read the result: {shlex.join(command(report.absolute().with_suffix('.sqlite')))}"
        )
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "export.sqlite")
        done = subprocess.run(command(output), stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode or not output.is_file():
            said = (done.stderr.strip() or done.stdout.strip()).decode(errors="replace")
            raise BadTraceError(f"could not be exported by nsys: {' '.join(said.split())[-300:]}")
        yield output


def summarize_processes(
    path: Path, summarize: Callable[[Trace], RankSummary], on_progress: Callable[[int], None]
) -> list[RankSummary]:
    # Open it as immutable, so that SQLite takes no lock: many cluster filesystems refuse locks.
    address = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
    size = path.stat().st_size
    with tempfile.TemporaryFile() as file:
        try:
            with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
                _check_whole(database, size)
                export = Export(database, Spill(file), lambda share: on_progress(int(share * size)))
        except sqlite3.Error as error:
            raise BadTraceError(
                f"is cut short, damaged or of an unknown schema: {error}"
            ) from error
        return [merge(export.parts(process), summarize) for process in export.processes]


def _check_whole(database: sqlite3.Connection, size: int) -> None:
    """Raise if the last page is cut short.

    SQLite notices missing pages, but fills a partial last page with zeros.
    """
    if size % database.execute("PRAGMA page_size").fetchone()[0]:
        raise sqlite3.DatabaseError("its last page is not whole")
