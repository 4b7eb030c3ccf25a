"""Progress in bytes, on stderr: a bar at a terminal, a line now and then in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

_BAR_SECONDS = 0.1
_LOG_SECONDS = 10.0


@contextlib.contextmanager
def byte_progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the bytes done so far."""
    at_terminal = sys.stderr.isatty()
    bar = progress.Progress(
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,  # a drawing thread could hold a lock while the caller forks
        redirect_stdout=False,
        redirect_stderr=False,
        transient=True,
    )
    task = bar.add_task(label, total=total)
    shown = time.monotonic()

    def update(done: int) -> None:
        nonlocal shown
        if time.monotonic() - shown < (_BAR_SECONDS if at_terminal else _LOG_SECONDS):
            return
        shown = time.monotonic()
        if at_terminal:
            bar.update(task, completed=done, refresh=True)
        else:
            share = f" ({done / total:.0%})" if total else ""
            print(f"{label}: {done / 1e6:,.0f} MB{share}", file=sys.stderr)

    with bar if at_terminal else contextlib.nullcontext():
        yield update
