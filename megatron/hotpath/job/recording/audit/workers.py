"""The file calls of the data loader's worker processes.

Each worker gets a thread that sleeps until its rank tells it to start watching, and again until it
is asked for what it saw.
"""

import contextlib
import multiprocessing
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.job.recording.audit import calls
from megatron.hotpath.job.recording.audit.ledger import Ledger, Site, Tally

_ANSWER_SECONDS = 10


class _Worker(NamedTuple):
    process: Any
    connection: Connection


@dataclass
class Heard:
    workers: int = 0
    silent: int = 0  # they ended before they could report, or did not answer
    sites: dict[Site, Tally] = field(default_factory=dict)


_idle: list[_Worker] = []
_watched: list[_Worker] | None = None


def _serve(connection: Connection) -> None:
    with contextlib.suppress(EOFError, OSError):  # the rank has ended
        connection.recv()
        ledger = Ledger()
        with calls.watching(ledger):
            connection.send(None)
            connection.recv()
        connection.send(dict(ledger.sites))


class _StartWorker(NamedTuple):
    """A class, because a worker that is not forked must unpickle it."""

    users: Function | None
    connections: list[Connection]

    def __call__(self, worker_id: int) -> None:
        threading.Thread(target=_serve, args=[self.connections[worker_id]], daemon=True).start()
        if self.users:
            self.users(worker_id)


def start_listening(start: Function, iterator: Any, loader: Any) -> None:
    """`start` is the constructor of torch's iterator, which starts the workers."""
    ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(loader.num_workers)), strict=True)
    users = loader.worker_init_fn
    loader.worker_init_fn = _StartWorker(users, list(theirs))
    try:
        start(iterator, loader)
    finally:
        loader.worker_init_fn = users
        for connection in theirs:
            connection.close()
    _idle[:] = [worker for worker in _idle if worker.process.is_alive()]
    _idle.extend(map(_Worker, iterator._workers, ours))
    if _watched is not None:
        _begin(_watched)


def _ask(worker: _Worker) -> Any:
    if not worker.process.is_alive():
        raise EOFError
    worker.connection.send(None)
    if not worker.connection.poll(_ANSWER_SECONDS):
        raise TimeoutError
    return worker.connection.recv()


def _begin(watched: list[_Worker]) -> None:
    while _idle:
        if (worker := _idle.pop()).process.is_alive():
            watched.append(worker)
            with contextlib.suppress(EOFError, OSError):
                _ask(worker)


@contextlib.contextmanager
def watching() -> Iterator[Heard]:
    """What it yields is filled in at the end, with all of this rank's workers added up."""
    global _watched
    heard = Heard()
    watched = _watched = []
    _begin(watched)
    try:
        yield heard
    finally:
        _watched = None
        heard.workers = len(watched)
        for worker in watched:
            sites = None  # which is also what a worker sends if it was late to begin
            with contextlib.suppress(EOFError, OSError):
                sites = _ask(worker)
            heard.silent += sites is None
            for site, tally in (sites or {}).items():
                heard.sites.setdefault(site._replace(thread=""), Tally()).add(tally)
