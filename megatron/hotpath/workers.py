"""Forked processes for long batch work, which neither hang their parent nor outlive it."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from megatron.hotpath.errors import HotpathError

_work: Callable[[Any], Any]  # set in each worker


def map_in_order[T, R](
    work: Callable[[T], R], items: Iterable[T], workers: int
) -> Generator[R, None, None]:
    """`map`, in parallel, reading only a few items ahead. Close it to stop the workers.

    `work` reaches them by fork, so it need not pickle and nothing is imported or loaded twice.
    """
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (work,))
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(_call, item))
            if len(pending) > 4 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise HotpathError("a worker process died, perhaps for lack of memory") from None
    finally:
        pool.shutdown(cancel_futures=True)


def call_in_child[R](work: Callable[[], R]) -> R:
    """Call `work` in a process of its own, so that all it opened or mapped is gone afterwards."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def child() -> None:
        follow_parent()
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


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    follow_parent()


def follow_parent() -> None:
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
