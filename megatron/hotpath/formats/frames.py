"""A stack as text: a frame is `path:line in function`, and the outermost comes first."""

import re
from collections.abc import Sequence

type Stack = Sequence[str]

_ABOVE_A_PACKAGE = re.compile(r".*/(?:(?:site|dist)-packages/|lib/python[\d.]+/|(?=megatron/))")
_PYTHON = re.compile(r"/lib/python[\d.]+/(?!\w+-packages/)|^<frozen ")
_PLUMBING = re.compile(rf"{_PYTHON.pattern}|-packages/torch/|/megatron/hotpath/job/")
# An earlier one may call a later one.
_PHASES = {
    "save_checkpoint": "checkpoint",
    "evaluate": "evaluation",
    "_next_data": "data",
    "finalize_model_grads": "grad_sync",
    "backward_step": "backward",
    "forward_step": "forward",
    "step_with_ready_grads": "optimizer",
    "training_log": "logging",
}


def frame(file: str, line: int | None, function: str) -> str:
    return f"{file}:{line} in {function}"


def short(path: str) -> str:
    """For a path, or a frame that begins with one."""
    return _ABOVE_A_PACKAGE.sub("", path, count=1)


def _innermost_outside(skipped: re.Pattern[str], stack: Stack) -> str:
    kept = (each for each in reversed(stack) if not skipped.search(each))
    return next(kept, stack[-1] if stack else "")


def innermost_outside_python(stack: Stack) -> str:
    return _innermost_outside(_PYTHON, stack)


def own_line(stack: Stack) -> str:
    """The innermost frame that is not Python's, torch's or one of our patches'."""
    return _innermost_outside(_PLUMBING, stack)


def phase_of(stack: Stack) -> str | None:
    """For a rank that could not say. The phases are named after Megatron's functions."""
    functions = [each.rpartition(" in ")[2] for each in stack]
    return next((phase for name, phase in _PHASES.items() if name in functions), None)


def function_of(frame: str) -> str:
    """The frame without its line number."""
    return re.sub(r":\w+ in (?=[^/]*$)", " in ", frame)
