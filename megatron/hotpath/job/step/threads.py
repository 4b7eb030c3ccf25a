"""Starts our background threads, so that they can be told from the job's own."""

import threading
from collections.abc import Callable
from typing import Any

_PREFIX = "hotpath-"


def start(name: str, target: Callable[..., object], *args: Any) -> threading.Thread:
    # A dump of all stacks has no thread names. Its readers find ours by this function's name,
    # which is `formats.frames.OUR_THREAD`.
    def hotpath_thread() -> None:
        target(*args)

    thread = threading.Thread(target=hotpath_thread, name=_PREFIX + name, daemon=True)
    thread.start()
    return thread


def is_ours(thread_name: str) -> bool:
    return thread_name.startswith(_PREFIX)
