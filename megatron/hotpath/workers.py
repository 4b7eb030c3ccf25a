"""A pool of forked processes for long batch work, which neither hangs nor outlives its parent."""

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


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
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
