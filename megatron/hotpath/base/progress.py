"""Show progress in bytes on stderr: a bar at a terminal, or a line now and then in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_BAR_SECONDS = 0.1
_LOG_SECONDS = 10.0

type Show = Callable[[int], None]


@contextlib.contextmanager
def byte_progress(label: str, total: int | None) -> Iterator[Show]:
    """Yield a function to call with the number of bytes done so far."""
    display, seconds = (_bar, _BAR_SECONDS) if sys.stderr.isatty() else (_lines, _LOG_SECONDS)
    shown = time.monotonic()

    def update(done: int) -> None:
        nonlocal shown
        if time.monotonic() - shown >= seconds:
            shown = time.monotonic()
            show(done)

    with display(label, total) as show:
        yield update


@contextlib.contextmanager
def _lines(label: str, total: int | None) -> Iterator[Show]:
    def show(done: int) -> None:
        share = f" ({done / total:.0%})" if total else ""
        print(f"{label}: {done / 1e6:,.0f} MB{share}", file=sys.stderr)

    yield show


@contextlib.contextmanager
def _bar(label: str, total: int | None) -> Iterator[Show]:
    from rich import console, progress  # importing it takes longer than reading a small trace

    with progress.Progress(
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        auto_refresh=False,  # a drawing thread could hold a lock while the caller forks
        redirect_stdout=False,
        redirect_stderr=False,
        transient=True,
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, completed=done, refresh=True)
