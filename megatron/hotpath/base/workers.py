"""Run long batch work in forked processes, which neither hang their parent nor outlive it.

Each worker has a connection of its own to the parent. A worker's death closes that connection,
so the parent notices at once, and can itself kill a worker at any moment. The workers of
`ProcessPoolExecutor` share one pipe instead: if a signal or the out-of-memory killer ends a worker
half-way through writing a result, the executor waits for the other half for ever.
"""

import contextlib
import ctypes
import itertools
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Generator, Iterable
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple

from megatron.hotpath.base.errors import HotpathError
from megatron.hotpath.base.signals import signals_deferred

_POLL_SECONDS = 0.2
_READ_AHEAD = 4  # items for each worker that have been read, but whose results are not yet yielded
_PR_SET_PDEATHSIG = 1


class WorkerDied(HotpathError):
    pass


def worker_count(most: int) -> int:
    """Return the number of cores that this process may use, but no more than `most`."""
    return min(most, len(os.sched_getaffinity(0)))


def map_in_order[T, R](
    work: Callable[[T], R],
    items: Iterable[T],
    workers: int,
    meanwhile: Callable[[], None] = lambda: None,
) -> Generator[R, None, None]:
    """Yield `work(item)` for each item, in order, computed by up to `workers` processes.

    Only a few items are read ahead. An exception from `work` is raised here, in its item's turn.
    Closing the generator kills the workers. `work` reaches them by fork, so it need not pickle,
    and nothing is imported or loaded twice. `meanwhile` is called now and then during a wait.
    """
    remaining = iter(items)
    pool: list[_Worker] = []
    busy: dict[Any, int] = {}  # worker -> the index of its item
    replies: dict[int, bytes] = {}  # by index
    sent = yielded = 0
    try:
        while True:
            # Only an idle worker gets an item. A busy one may be blocked in sending its reply,
            # and the parent would then block in sending the item.
            room = min(workers - len(busy), _READ_AHEAD * workers - (sent - yielded))
            for item in itertools.islice(remaining, room):
                if len(busy) == len(pool):
                    with signals_deferred():  # or the child could unwind the parent's stack
                        pool.append(_Worker(work))
                worker = next(worker for worker in pool if worker not in busy)
                worker.send(item)
                busy[worker] = sent
                sent += 1
            if yielded == sent:
                return
            if finished := wait(busy, 0 if yielded in replies else _POLL_SECONDS):
                replies |= {
                    busy.pop(worker): worker.receive() for worker in pool if worker in finished
                }
            elif yielded in replies:
                yield pickle.loads(replies.pop(yielded)).unwrap()
                yielded += 1
            else:
                meanwhile()
    finally:
        with signals_deferred():
            for worker in pool:
                worker.kill()
        for worker in pool:
            worker.join()


def call_in_child[R](work: Callable[[], R]) -> R:
    """Call `work` in a process of its own, so that all it opened or mapped is gone afterwards."""
    (result,) = map_in_order(lambda _: work(), [None], workers=1)
    return result


class _Reply(NamedTuple):
    result: Any = None
    error: BaseException | None = None
    stack: str = ""  # the error's traceback, which pickling drops

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error from RuntimeError(f"in a worker process:\n{self.stack}")
        return self.result


class _Worker:
    """The parent's handle on one forked process.

    This is not a `multiprocessing.Process`. Python waits at exit for those, unless they are
    daemons, and a daemon may not start the workers of a DataLoader.
    """

    def __init__(self, work: Callable[[Any], Any]) -> None:
        self._connection, childs_end = Pipe()
        parent = os.getpid()
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()  # or the child could print the buffered text again
        self._pid = os.fork()
        if self._pid == 0:
            try:
                _serve(work, childs_end, parent)
            finally:
                os._exit(1)
        childs_end.close()

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, item: Any) -> None:
        try:
            self._connection.send(item)
        except OSError:
            raise self._death() from None

    def receive(self) -> bytes:
        try:
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            raise self._death() from None

    def kill(self) -> None:
        if not self._connection.closed:  # after `join`, the pid may belong to another process
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def join(self) -> int | None:
        """Wait for the process to end, and return its exit code if that is still to be had."""
        if not self._connection.closed:
            self._connection.close()
            with contextlib.suppress(ChildProcessError):  # if our launcher ignores SIGCHLD
                return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return None

    def _death(self) -> WorkerDied:
        self.kill()
        code = self.join()
        if code in (None, -signal.SIGKILL):
            return WorkerDied("a worker process died, perhaps for lack of memory")
        return WorkerDied(f"a worker process died (exit code {code})")


def _serve(work: Callable[[Any], Any], connection: Connection, parent: int) -> None:
    """Answer each item from the parent with a `_Reply`, until this worker is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Ask the kernel to kill this worker when the parent ends, unless it has ended already.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        return
    # A DataLoader's workers would keep the connection open, and hide this worker's death.
    os.register_at_fork(after_in_child=connection.close)
    while True:
        item = connection.recv()
        try:
            reply = pickle.dumps(_Reply(work(item)))
        except BaseException as error:
            reply = _pickled_error(error)
        connection.send_bytes(reply)
        del reply  # it can be large, and the next item may take long


def _pickled_error(error: BaseException) -> bytes:
    stack = "".join(traceback.format_exception(error))
    try:
        return pickle.dumps(_Reply(error=error, stack=stack))
    except Exception:
        return pickle.dumps(_Reply(error=RuntimeError(repr(error)), stack=stack))
