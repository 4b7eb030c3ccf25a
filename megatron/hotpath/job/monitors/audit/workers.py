"""Audits the file calls of the data loader's worker processes.

Each worker gets a thread that sleeps until its rank tells it to start watching, and then until the
rank asks for the result.
"""

import contextlib
import multiprocessing
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.job.monitors.audit import calls
from megatron.hotpath.job.monitors.audit.sites import Site, SiteCounter, Tally
from megatron.hotpath.job.step import threads

_ANSWER_SECONDS = 10


class _Worker(NamedTuple):
    process: Any
    connection: Connection


@dataclass
class WorkerAudit:
    """The file calls of all of one rank's loader workers, added up."""

    workers: int = 0
    silent: int = 0  # how many workers ended before they could report, or did not answer
    sites: dict[Site, Tally] = field(default_factory=dict)


_unwatched: list[_Worker] = []
_watched: list[_Worker] | None = None


def _serve(connection: Connection) -> None:
    with contextlib.suppress(EOFError, OSError):  # the rank has ended
        connection.recv()
        counter = SiteCounter()
        with calls.watching(counter):
            connection.send(None)
            connection.recv()
        connection.send(dict(counter.sites))


class _StartWorker(NamedTuple):
    """The workers' `worker_init_fn`. It is a class, since a spawned worker must unpickle it."""

    users_init: Function | None
    connections: list[Connection]

    def __call__(self, worker_id: int) -> None:
        threads.start("audit", _serve, self.connections[worker_id])
        if self.users_init:
            self.users_init(worker_id)


def start_workers(start: Function, iterator: Any, loader: Any) -> None:
    """Start a loader's workers, each with an audit thread.

    `start` is the constructor of torch's iterator, which starts the workers.
    """
    ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(loader.num_workers)), strict=True)
    users_init = loader.worker_init_fn
    loader.worker_init_fn = _StartWorker(users_init, list(theirs))
    try:
        start(iterator, loader)
    finally:
        loader.worker_init_fn = users_init
        for connection in theirs:
            connection.close()
    _unwatched[:] = [worker for worker in _unwatched if worker.process.is_alive()]
    _unwatched.extend(map(_Worker, iterator._workers, ours))
    if _watched is not None:
        _watch_new_workers(_watched)


def _ask(worker: _Worker) -> Any:
    if not worker.process.is_alive():
        raise EOFError
    worker.connection.send(None)
    if not worker.connection.poll(_ANSWER_SECONDS):
        raise TimeoutError
    return worker.connection.recv()


def _watch_new_workers(watched: list[_Worker]) -> None:
    while _unwatched:
        if (worker := _unwatched.pop()).process.is_alive():
            watched.append(worker)
            with contextlib.suppress(EOFError, OSError):
                _ask(worker)


@contextlib.contextmanager
def watching() -> Iterator[WorkerAudit]:
    """Audit this rank's workers during the block. The result is filled in when the block ends."""
    global _watched
    audited = WorkerAudit()
    watched = _watched = []
    _watch_new_workers(watched)
    try:
        yield audited
    finally:
        _watched = None
        audited.workers = len(watched)
        for worker in watched:
            sites = None  # a worker that began too late sends None too
            with contextlib.suppress(EOFError, OSError):
                sites = _ask(worker)
            audited.silent += sites is None
            for site, tally in (sites or {}).items():
                audited.sites.setdefault(site._replace(thread=""), Tally()).add(tally)
