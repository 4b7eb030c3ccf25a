"""Notes why a loop on Core exits. Python tells an exit handler no exit code."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import CodeType

from megatron.hotpath.job.loops import CORE, Loop
from megatron.hotpath.job.step import monitoring


def note(error: BaseException) -> None:
    """Keep what ends the process: an exit, or the error that the script caught before it."""
    if isinstance(error, SystemExit):
        # A new one, which keeps no frame's tensors alive.
        error = (error.code and error.__context__) or SystemExit(error.code)
    CORE.exit_request = error


def _leaving_a_frame(code: CodeType, offset: int, error: BaseException) -> None:
    if (
        isinstance(error, SystemExit)
        and sys._getframe(1).f_back is None
        and threading.current_thread() is threading.main_thread()
    ):
        note(error)


@contextlib.contextmanager
def watching(loop: Loop) -> Iterator[None]:
    """Note a `SystemExit` that leaves the main thread's outermost frame."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(LookupError):
            callbacks = {monitoring.EVENTS.PY_UNWIND: _leaving_a_frame}
            stack.enter_context(monitoring.calling("hotpath exit", callbacks))
        yield
