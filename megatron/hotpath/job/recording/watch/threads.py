"""The stacks of this process's threads, read from another thread."""

import re
import sys
import threading
from types import FrameType

from megatron.hotpath.formats import frames
from megatron.hotpath.job.step import stacks

OURS = "hotpath-"  # how our threads' names begin

_WAITS = re.compile(
    r"/torch/distributed/(distributed_c10d|rendezvous)\.py:|/torch/cuda/\w+\.py:\d+ in synchronize"
    r"|/hotpath/job/(step/late|patches/step_record|hosts/common/agreement)\.py:"
)


def stack_of(frame: FrameType | None) -> list[str]:
    found, passing_on = [], tuple(stacks.passing_on)
    while frame is not None:
        code = frame.f_code
        if not code.co_filename.startswith(passing_on):
            found.append(frames.frame(code.co_filename, frame.f_lineno, code.co_name))
        frame = frame.f_back
    return found[::-1]


def _other_frames() -> dict[int, FrameType]:
    """With our own frame in it, this would be part of a cycle. That would keep the training
    thread's frames, and the tensors in them, until the next garbage collection."""
    current = sys._current_frames()
    del current[threading.get_ident()]
    return current


def _started_by_python() -> dict[int | None, str]:
    threads = threading.enumerate()
    return {t.ident: t.name for t in threads if not isinstance(t, threading._DummyThread)}


def training_stack(thread: int) -> list[str]:
    """During backward on a GPU it goes on in autograd's thread, which Python did not start."""
    current = _other_frames()
    stack = stack_of(current.get(thread))
    if stack and stack[-1].endswith("backward"):
        known = _started_by_python()
        stack += stack_of(next((f for ident, f in current.items() if ident not in known), None))
    return stack


def all_stacks() -> dict[str, list[str]]:
    names = _started_by_python()
    return {
        f"{name} ({ident:#x})": stack_of(frame)
        for ident, frame in _other_frames().items()
        if not (name := names.get(ident, "native")).startswith(OURS)
    }


def is_waiting(stack: list[str]) -> bool:
    """For other ranks, or for the GPU. A GPU can also hold up any line that launches a kernel."""
    return bool(_WAITS.search(frames.innermost_outside_python(stack)))
