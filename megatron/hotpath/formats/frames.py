"""Reads stacks that are stored as text: each frame is `path:line in function`, outermost first.

Such a stack may come from another process or from an older hotpath, so a frame's path is all that
says whose code it is. Inside a job, modules declare their role instead: see job/step/stacks.py.
"""

import re
from collections.abc import Sequence

from megatron.hotpath.formats.phases import Phase

type Stack = Sequence[str]

OUR_THREAD = "hotpath_thread"  # the outermost function of ours in each of our threads
_OUR_THREAD_IN_0_1 = "/job/recording/"  # what marks them in the stacks that hotpath 0.1 stored

# ms-swift and verl have folders called `megatron` too, so Megatron is known by its packages.
_MEGATRON = "megatron/(?:core|training|bridge|hotpath|legacy|rl|post_training|inference|energon)/"
_ABOVE_A_PACKAGE = re.compile(rf".*/(?:(?:site|dist)-packages/|lib/python[\d.]+/|(?={_MEGATRON}))")
_PYTHON = re.compile(r"/lib/python[\d.]+/(?!\w+-packages/)|^<frozen ")
# Our code that runs inside Megatron's calls. `hotpath/gpt` is not here: it is the training script.
_OUR_PATCHES = re.compile(r"(^|/)megatron/hotpath/(job|engine)/")
_PLUMBING = re.compile(rf"{_PYTHON.pattern}|-packages/torch/|{_OUR_PATCHES.pattern}")
_LAUNCHERS = re.compile(r"/torch/_inductor/runtime/static_|/triton/backends/\w+/driver\.py:")
# Megatron's function for each phase. The first match wins, since a function may call those below
# it.
_PHASES = {
    "save_checkpoint": Phase.CHECKPOINT,
    "evaluate": Phase.EVALUATION,
    "_next_data": Phase.DATA,
    "finalize_model_grads": Phase.GRAD_SYNC,
    "backward_step": Phase.BACKWARD,
    "forward_step": Phase.FORWARD,
    "step_with_ready_grads": Phase.OPTIMIZER,
    "training_log": Phase.LOGGING,
}


def is_our_thread(stack: Stack) -> bool:
    """Return whether this is the stack of one of hotpath's background threads."""
    return any(
        each.endswith(f" in {OUR_THREAD}") or _OUR_THREAD_IN_0_1 in each for each in stack[:4]
    )


def frame(file: str, line: int | None, function: str) -> str:
    return f"{file}:{line} in {function}"


def short(path: str) -> str:
    """Return a path, or a frame, without the folders above its package."""
    return _ABOVE_A_PACKAGE.sub("", path, count=1)


def _innermost_outside(skipped: re.Pattern[str], stack: Stack) -> str:
    kept = (each for each in reversed(stack) if not skipped.search(each))
    return next(kept, stack[-1] if stack else "")


def innermost_outside_python(stack: Stack) -> str:
    """Return the innermost frame that is not in Python's standard library."""
    return _innermost_outside(_PYTHON, stack)


def own_line(stack: Stack) -> str:
    """Return the innermost frame of the user's or Megatron's code.

    That leaves out Python's library, torch and our patches, unless the stack has nothing else.
    """
    return _innermost_outside(_PLUMBING, stack)


def without_our_wrappers(stack: Stack) -> list[str]:
    """Return the stack without the frames of our patches, which only pass a call on.

    The innermost frame always stays, since that is the code that was running.
    """
    return [*(each for each in stack[:-1] if not _OUR_PATCHES.search(each)), *stack[-1:]]


def is_launching(stack: Stack) -> bool:
    """Return whether the stack ends in a kernel launcher that keeps the GIL while it blocks.

    A launch blocks when the GPU's queue is full.
    """
    return bool(stack and _LAUNCHERS.search(stack[-1]))


def phase_of(stack: Stack) -> str | None:
    """Infer the phase from Megatron's function names, for a rank that could not report it."""
    functions = [each.rpartition(" in ")[2] for each in stack]
    return next((phase.key for name, phase in _PHASES.items() if name in functions), None)


def function_of(frame: str) -> str:
    """Return the frame without its line number."""
    return re.sub(r":\w+ in (?=[^/]*$)", " in ", frame)
