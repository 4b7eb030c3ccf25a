"""Notes why a loop on Core exits. Python tells an exit handler no exit code."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import CodeType

from megatron.hotpath.job.loops import CORE, Loop
from megatron.hotpath.job.step import monitoring

_UNWIND = monitoring.EVENTS.PY_UNWIND

_is_launched = False
_tool: int | None = None


@contextlib.contextmanager
def launching() -> Iterator[None]:
    """Note what ends the script that our launcher runs in this block."""
    global _is_launched
    _is_launched = True
    try:
        yield
    except BaseException as error:
        _note(error)
        raise


@contextlib.contextmanager
def watching(loop: Loop) -> Iterator[None]:
    """Without our launcher, note a `SystemExit` that leaves the main thread's outermost frame."""
    global _tool
    with contextlib.ExitStack() as stack:
        if not _is_launched:
            with contextlib.suppress(LookupError):
                _tool = stack.enter_context(monitoring.calling("hotpath exit", {_UNWIND: _unwind}))
        try:
            yield
        finally:
            _tool = None


def pause(paused: bool) -> None:
    """Stop watching in the main thread's passes, where `hasattr` raises thousands of errors."""
    if _tool is not None and _is_main_thread():
        sys.monitoring.register_callback(_tool, _UNWIND, None if paused else _unwind)


def _unwind(code: CodeType, offset: int, error: BaseException) -> None:
    if isinstance(error, SystemExit) and sys._getframe(1).f_back is None and _is_main_thread():
        _note(error)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _note(error: BaseException) -> None:
    if isinstance(error, SystemExit):
        # Prefer the error that the script has caught. A new exit keeps no frame's tensors alive.
        error = (error.code and error.__context__) or SystemExit(error.code)
    CORE.exit_request = error
