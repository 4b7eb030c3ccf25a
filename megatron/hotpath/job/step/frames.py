"""Answers every question that a patch has about its caller, by looking at frames and bytecode.

Two of our changes could break code that we have not read: a lazy scalar is not a real float, and a
deferred check raises later. So we make them only if the stack shows that no user code can notice.

"User code" is any function that is not ours, not a known decorator's, and not an unedited function
of Megatron's that some swap `trusts` or `stands_for`. A fork's edited function is user code.
"""

import contextlib
import dis
import functools
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from megatron.hotpath.engine import fingerprints
from megatron.hotpath.job.step import lazy

_OURS = fingerprints.OURS
_WRAPPERS = (_OURS, *fingerprints.DECORATORS)

# Each loop's `train`, as module:function. The value returns the user code, if any, to which that
# loop hands a step's numbers.
train_functions: dict[str, Callable[[], str]] = {}
gated_steps: set[str] = set()  # the `train_step` functions that pass the gate before they update

wait_reason = ""  # why the host is waiting just now, for the audit to print


class Caller(NamedTuple):
    name: str  # module:function
    is_known: bool  # false for user code


def _name_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}"


def _outwards(frame: FrameType | None) -> Iterator[tuple[str, FrameType]]:
    while frame is not None:
        yield _name_of(frame), frame
        frame = frame.f_back


def _is_known(module: str, code: CodeType) -> bool:
    return module.startswith(_WRAPPERS) or fingerprints.is_released_code(code)


def direct_caller() -> str:
    """Return who called the function that asks, as module:function."""
    return _name_of(sys._getframe(2))


def nearest_caller(outside: str = "") -> Caller:
    """Return the nearest function on the stack that is neither ours nor in the module `outside`."""
    skipped = (_OURS, f"{outside}:")
    for name, frame in _outwards(sys._getframe(1)):
        if not name.startswith(skipped):
            return Caller(name, _is_known(name, frame.f_code))
    return Caller("", False)


def callers() -> list[str]:
    """Return every function on this thread's stack as module:function, innermost first."""
    return [name for name, _ in _outwards(sys._getframe(1))]


def user_wrapper_of(function: Any, library: str = "") -> str:
    """Return the name of `function`, or of a wrapper on it, if that is user code. Else "".

    The functions of the package `library` do not count as user code.
    """
    while function is not None:
        if not (home := fingerprints.home(function)):
            return f"a {type(function).__name__} object"
        if home.partition(".")[0] != library and not _is_known(home, function.__code__):
            return f"{home}:{function.__code__.co_name}"
        function = getattr(function, "__wrapped__", None)
    return ""


def _user_code_or_loop() -> Caller:
    """Return the nearest user code on the stack, or the training loop if there is none below it."""
    for name, frame in _outwards(sys._getframe(1)):
        if not (known := _is_known(name, frame.f_code)) or name in train_functions:
            return Caller(name, known)
    return Caller("a loop that hotpath does not know", False)


def in_user_code() -> bool:
    """Return whether the training loop, or any function between it and here, is user code."""
    return not _user_code_or_loop().is_known


def user_code_that_sees_result() -> str:
    """Return the user code that can see what the asking function returns, or "" if none can."""
    name, is_the_loop = _user_code_or_loop()
    return train_functions[name]() if is_the_loop else name


@functools.cache
def _in_a_try_or_with(code: CodeType, offset: int) -> bool:
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return any(entry.start <= offset < entry.end for entry in entries)


@functools.cache
def _has_an_except(code: CodeType) -> bool:
    names = [instruction.opname for instruction in dis.get_instructions(code)]
    bare = ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names)
    return bare or not {"CHECK_EXC_MATCH", "CHECK_EG_MATCH"}.isdisjoint(names)


def _may_catch(name: str, frame: FrameType) -> bool:
    code = frame.f_code
    if _is_known(name, code) or not _in_a_try_or_with(code, frame.f_lasti):
        return False
    # Megatron's layers and schedules are full of `with` blocks, none of which swallows an error.
    return not name.startswith("megatron.") or _has_an_except(code)


def user_code_that_may_catch(training_thread: int) -> str:
    """Return the user code that might catch what the asking function raises, or ""."""
    stacks = [sys._getframe(1)]
    if threading.get_ident() != training_thread:  # autograd raises it again on that thread
        stacks.append(sys._current_frames()[training_thread])
    for innermost in stacks:
        for name, frame in _outwards(innermost):
            if _may_catch(name, frame):
                return name
            if name in train_functions:
                return ""
    return ""


def mentions(function: Any, name: str) -> bool:
    """Return whether a function's own body uses a global or an attribute of that name."""
    code = getattr(inspect.unwrap(function), "__code__", None)  # a script's object has none
    return code is not None and name in code.co_names


def forward_step_mentions(names: frozenset[str]) -> bool:
    """Return whether the script's code between Megatron's schedule and here uses such a name."""
    for name, frame in _outwards(sys._getframe(1)):
        if name.startswith(("megatron.core.pipeline_parallel.", "megatron.training.training:")):
            break
        if not name.startswith(_OURS) and not names.isdisjoint(frame.f_code.co_names):
            return True
    return False


@contextlib.contextmanager
def explaining_waits(reason: str) -> Iterator[None]:
    """Have the audit print this reason beside any wait for the GPU in the block."""
    global wait_reason
    before, wait_reason = wait_reason, reason
    try:
        yield
    finally:
        wait_reason = before


def lazy_or_float(
    tensor: torch.Tensor, kind: Callable[[torch.Tensor], lazy.LazyScalar] = lazy.LazyScalar
) -> lazy.LazyScalar | float:
    """Return a tensor's value: lazily if only Megatron's loop will see it, and else as a float."""
    value = kind(tensor)
    if not (who := user_code_that_sees_result()):
        return value
    reason = f"This number is read at once, because {who} can see it and needs a real float."
    with explaining_waits(reason):
        return value.get()
