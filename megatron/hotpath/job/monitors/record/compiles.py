"""Counts and times what `torch.compile` compiles during a step, and notes the function and why.

The hooks run only when torch compiles, so a step that compiles nothing pays nothing. torch's own
callbacks would not do: they name no function, and `torch.compiler.reset` removes them.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from types import CodeType
from typing import TYPE_CHECKING

from megatron.hotpath.base.redaction import without_own_secrets
from megatron.hotpath.engine import Call, Swap
from megatron.hotpath.formats import frames
from megatron.hotpath.formats.phases import OCCASIONAL, PHASES, WARM_UP_STEPS
from megatron.hotpath.job.monitors.record import slots, waits
from megatron.hotpath.job.step import phases

if TYPE_CHECKING:
    from megatron.hotpath.job.monitors.record.recorder import Recorder

_HANDLER = "torch._dynamo.callback:CompilationCallbackHandler"
_MOST_FUNCTIONS = 64  # that get notes
_MOST_CHARACTERS = 300

# The compiles and their microseconds since the warm-up, by function, place and phase.
_totals: dict[tuple[str, str, str], tuple[int, int]] = {}
_backward = contextlib.ExitStack()  # holds the timing of a backward graph's compile


def reset() -> None:
    _totals.clear()


def _delayed_recorder() -> "Recorder | None":
    """Return the recorder if a compile on this thread holds up the ordinary work of a step."""
    recorder = waits.recorder
    if recorder is None or recorder.compiling or recorder.slot >= slots.WAIT:
        return None
    in_the_step = threading.get_ident() == recorder.thread or recorder.slot == slots.BACKWARD
    return recorder if in_the_step and PHASES[recorder.slot] not in OCCASIONAL else None


@contextlib.contextmanager
def _timing(recorder: "Recorder", code: CodeType | None) -> Iterator[None]:
    """Time the compile of a function, or of a backward graph if `code` is None."""
    recorder.compiling, phase, began = True, PHASES[recorder.slot], time.perf_counter()
    try:
        yield
    finally:
        recorder.compiling, us = False, round(1e6 * (time.perf_counter() - began))
        counts = recorder.counts
        counts["compiles"] = counts.get("compiles", 0) + (code is not None)
        counts["compile_us"] = counts.get("compile_us", 0) + us
        with contextlib.suppress(Exception):  # the note is not worth failing a compile for
            _note(recorder, code, phase, us)


def _note(recorder: "Recorder", code: CodeType | None, phase: str, us: int) -> None:
    from megatron.hotpath.formats.record import Compile  # it needs msgspec

    where = f"{frames.short(code.co_filename)}:{code.co_firstlineno}" if code else ""
    key = _storable(code.co_name if code else ""), _storable(where), phase
    if recorder.steps < WARM_UP_STEPS or (key not in _totals and len(_totals) >= _MOST_FUNCTIONS):
        return
    count, total_us = _totals.get(key, (0, 0))
    _totals[key] = count, total_us = count + 1, total_us + us
    if count.bit_count() == 1:
        reason = _storable(without_own_secrets(_latest_reason(code))) if code else ""
        recorder.notes.append(Compile(*key, reason, count, total_us, step=phases.step))


def _latest_reason(code: CodeType) -> str:
    """Return the first line of torch's reason for the compile that has just ended."""
    history = sys.modules["torch._dynamo.utils"].get_compilation_metrics()
    if not history or getattr(history[-1], "co_name", None) not in (None, code.co_name):
        return ""
    return str(getattr(history[-1], "recompile_reason", None) or "").partition("\n")[0]


def _storable(text: str) -> str:
    return text[:_MOST_CHARACTERS].encode(errors="replace").decode()


def _compiling(call: Call) -> contextlib.AbstractContextManager[None] | None:
    recorder = _delayed_recorder()
    return _timing(recorder, call.arguments["code"]) if recorder else None


def _backward_begins(call: Call) -> None:
    """Begin to time a backward graph, which torch compiles only when it is first needed."""
    trigger = getattr(call.args[-1], "callback_trigger", None)
    if getattr(trigger, "name", "") == "LAZY_BACKWARD" and (recorder := _delayed_recorder()):
        _backward.enter_context(_timing(recorder, None))


def _backward_ends(call: Call) -> None:
    _backward.close()


SWAPS = (
    Swap(
        "torch._dynamo.convert_frame:_compile",
        hook=_compiling,
        parameters=("code",),
        aliases=False,
        provides="compiles in the record",
    ),
    Swap(
        f"{_HANDLER}.run_start_callbacks",
        hook=_backward_begins,
        needs=("CompilationCallbackHandler.run_end_callbacks",),
        provides="the compiles of backward graphs",
    ),
    Swap(f"{_HANDLER}.run_end_callbacks", hook=_backward_ends, optional=True),
)
