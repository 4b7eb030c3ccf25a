"""Forked processes for long batch work, which neither hang their parent nor outlive it."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from megatron.hotpath.base.errors import HotpathError

_POLL_SECONDS = 0.2

# Set in each worker.
_work: Callable[[Any], Any]
_stopping: Any = None


class WorkerDied(HotpathError):
    pass


def worker_count(most: int) -> int:
    return min(most, len(os.sched_getaffinity(0)))


def map_in_order[T, R](
    work: Callable[[T], R],
    items: Iterable[T],
    workers: int,
    meanwhile: Callable[[], None] = lambda: None,
) -> Generator[R, None, None]:
    """`map`, in parallel, reading only a few items ahead. Close it to stop the workers.

    `work` reaches them by fork, so it need not pickle and nothing is imported or loaded twice.
    `meanwhile` is called now and then while this process waits for a result.
    """
    context = multiprocessing.get_context("fork")
    stopping = context.RawValue("b")
    pool = ProcessPoolExecutor(workers, context, _start, (work, stopping))
    pending: deque[Future[R]] = deque()

    def oldest() -> R:
        while not wait([pending[0]], _POLL_SECONDS).done:
            meanwhile()
        return pending.popleft().result()

    try:
        for item in items:
            pending.append(pool.submit(_call, item))
            if len(pending) > 4 * workers:
                yield oldest()
        while pending:
            yield oldest()
    except BrokenProcessPool:
        raise WorkerDied("a worker process died, perhaps for lack of memory") from None
    finally:
        stopping.value = 1
        pool.shutdown(cancel_futures=True)


def stop_if_unwanted() -> None:
    """Long work calls this now and then, since a pool cannot close until its workers are idle."""
    if _stopping is not None and _stopping.value:
        raise HotpathError("stopped")


def call_in_child[R](work: Callable[[], R]) -> R:
    """Call `work` in a process of its own, so that all it opened or mapped is gone afterwards."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def child() -> None:
        _follow_parent()
        try:
            sender.send(work())
        except HotpathError as error:
            sender.send(error)
        except Exception as error:
            # A loader worker's error quotes its whole traceback, with the cause last.
            cause = str(error).strip().rpartition("\n")[2]
            sender.send(HotpathError(f"{type(error).__name__}: {cause}"))

    process = context.Process(target=child)
    process.start()
    sender.close()
    try:
        result: R = receiver.recv()
    except EOFError:
        process.join()
        raise HotpathError(f"a worker process died (exit code {process.exitcode})") from None
    finally:
        receiver.close()
        process.kill()
        process.join()
    if isinstance(result, HotpathError):
        raise result
    return result


def _start(work: Callable[[Any], Any], stopping: Any) -> None:
    global _work, _stopping
    _work, _stopping = work, stopping
    _follow_parent()


def _follow_parent() -> None:
    """Call this first in a forked worker, so that it ends when its parent does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call(item: Any) -> Any:
    return _work(item)
