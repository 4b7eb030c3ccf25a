"""Notes why a loop on Core exits. Python tells an exit handler no exit code."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from types import CodeType, FrameType

from megatron.hotpath.job.loops import CORE, Loop
from megatron.hotpath.job.step import monitoring
from megatron.hotpath.job.step.raised import is_an_error

_UNWIND = monitoring.EVENTS.PY_UNWIND
_TOOLS = (5, 3)  # we hold the id until the end, so never a debugger's, coverage's or a profiler's
# This catches what ends a child of multiprocessing.
_BOOTSTRAP = BaseProcess._bootstrap.__code__  # type: ignore[attr-defined]

_launched_pid = 0
_tool: int | None = None
_last_frame: FrameType | None = None
_last_code: CodeType | None = None


@contextlib.contextmanager
def launching() -> Iterator[None]:
    """Note what ends the script that our launcher runs in this block."""
    global _launched_pid
    _launched_pid = os.getpid()
    try:
        yield
    except BaseException as error:
        _note(error)
        raise


@contextlib.contextmanager
def watching(loop: Loop) -> Iterator[None]:
    """Without our launcher, note the exception that leaves the main thread's last frame."""
    global _tool, _last_frame, _last_code
    with contextlib.ExitStack() as stack:
        if _launched_pid != os.getpid() and (frame := _find_last_frame()):
            _last_frame, _last_code = frame, frame.f_code
            with contextlib.suppress(LookupError):
                events = monitoring.calling("hotpath exit", {_UNWIND: _unwind}, _TOOLS)
                _tool = stack.enter_context(events)
        try:
            yield
        finally:
            _tool = _last_frame = _last_code = None


def pause(paused: bool) -> None:
    """Stop watching in the main thread's passes, where `hasattr` raises thousands of errors."""
    if _tool is not None and threading.get_ident() == threading.main_thread().ident:
        sys.monitoring.register_callback(_tool, _UNWIND, None if paused else _unwind)


def _find_last_frame() -> FrameType | None:
    """Return the main thread's frame whose end decides the exit code."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_back and frame.f_back.f_code is not _BOOTSTRAP:
        frame = frame.f_back
    return frame


def _unwind(code: CodeType, offset: int, error: BaseException) -> None:
    if code is _last_code and sys._getframe(1) is _last_frame:
        _note(error)


def _note(ending: BaseException) -> None:
    """Keep the error behind an exit that failed, or else only the exit code."""
    code, cause = (
        (ending.code, ending.__context__) if isinstance(ending, SystemExit) else (1, ending)
    )
    CORE.exit_request = cause if code and is_an_error(cause) else SystemExit(code)
