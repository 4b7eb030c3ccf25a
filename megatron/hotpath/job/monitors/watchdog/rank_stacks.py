"""Reads the stacks of this rank's threads and child processes, from the watchdog's threads."""

import contextlib
import json
import mmap
import multiprocessing.util
import os
import re
import sys
import threading
import time
from types import FrameType

import psutil

from megatron.hotpath.formats import frames
from megatron.hotpath.formats.pulse import ChildProcess
from megatron.hotpath.job.step import stacks, threads

_WAITS = re.compile(
    r"/torch/distributed/(distributed_c10d|rendezvous)\.py:|/torch/cuda/\w+\.py:\d+ in synchronize"
)
_FILE_LOCKS = re.compile(r"/filelock/|/torch/utils/file_baton\.py:")
_POLL_SECONDS = 0.5
_CHILD_FRAMES = 16
_MOST_CHILDREN = 64
_PIPE_BUF = 4096  # a write of at most this size is never mixed with another process's


def stack_of(frame: FrameType | None) -> list[str]:
    """Return the stack that ends at `frame`, outermost first and without our hidden wrappers."""
    found = []
    while frame is not None:
        code = frame.f_code
        if not stacks.has_role(code.co_filename, stacks.Role.HIDDEN):
            found.append(frames.frame(code.co_filename, frame.f_lineno, code.co_name))
        frame = frame.f_back
    return found[::-1]


def _frames_of_other_threads() -> dict[int, FrameType]:
    """Return the innermost frame of every thread but this one.

    With our own frame in it, the result would be part of a reference cycle. That would keep the
    training thread's frames, and the tensors in them, until the next garbage collection.
    """
    current = sys._current_frames()
    del current[threading.get_ident()]
    return current


def _python_thread_names() -> dict[int | None, str]:
    running = threading.enumerate()
    return {t.ident: t.name for t in running if not isinstance(t, threading._DummyThread)}


def training_stack(thread: int) -> list[str]:
    """Return the training thread's stack.

    On a GPU, the backward pass runs in autograd's thread, so that thread's stack is appended. We
    know it as the thread that Python did not start.
    """
    current = _frames_of_other_threads()
    # Between steps, the thread that trained may have ended.
    stack = stack_of(current.get(thread) or current.get(threading.main_thread().ident or 0))
    if stack and stack[-1].endswith("backward"):
        known = _python_thread_names()
        stack += stack_of(next((f for ident, f in current.items() if ident not in known), None))
    return stack


def all_stacks() -> dict[str, list[str]]:
    """Return the stack of every thread that is not one of ours, by the thread's name and id."""
    names = _python_thread_names()
    return {
        f"{name} ({ident:#x})": stack_of(frame)
        for ident, frame in _frames_of_other_threads().items()
        if not threads.is_ours(name := names.get(ident, "native"))
    }


def polls_a_lock(stack: list[str]) -> bool:
    return bool(_FILE_LOCKS.search(frames.innermost_outside_python(stack)))


def native_ids_of_our_threads() -> set[int | None]:
    return {thread.native_id for thread in threading.enumerate() if threads.is_ours(thread.name)}


def is_waiting(stack: list[str]) -> bool:
    """Return whether the stack is in a call that waits for other ranks or for the GPU.

    A GPU can also block any line that launches a kernel, which a stack does not show.
    """
    place = frames.innermost_outside_python(stack)
    return bool(_WAITS.search(place)) or stacks.has_role(place, stacks.Role.WAITS)


class ChildStacks:
    """Describes a rank's child processes: loader workers, checkpoint writers and compilers.

    Each child that multiprocessing forks gets a thread, which sends the child's stack when the rank
    asks. Asking by signal would kill a child that has since started another program.
    """

    def __init__(self) -> None:
        # A byte shared with the children; a change asks for their stacks.
        self._request = mmap.mmap(-1, 1)
        self._answers, self._answers_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        multiprocessing.util.register_after_fork(self, ChildStacks._start_answering)

    def describe(self) -> list[ChildProcess]:
        found = []
        for process in psutil.Process().children(recursive=True)[:_MOST_CHILDREN]:
            with contextlib.suppress(psutil.Error):
                found.append(ChildProcess(process.pid, process.name(), process.status()))
        if found:
            self._read()  # discard late answers to the previous request
            self._request[0] = (self._request[0] + 1) % 256
            time.sleep(1.5 * _POLL_SECONDS)
            stacks = dict(map(json.loads, self._read().splitlines()))
            for child in found:
                child.stack = stacks.get(child.pid, [])
        return found

    def _read(self) -> bytes:
        try:
            return os.read(self._answers, 1 << 20)
        except BlockingIOError:
            return b""

    def _start_answering(self) -> None:
        threads.start("stack", self._answer, threading.get_ident())

    def _answer(self, thread: int) -> None:
        asked = self._request[0]
        while True:
            time.sleep(_POLL_SECONDS)
            if asked != (asked := self._request[0]):
                stack = stack_of(sys._current_frames().get(thread))[-_CHILD_FRAMES:]
                while len(line := json.dumps([os.getpid(), stack]) + "\n") > _PIPE_BUF:
                    del stack[0]
                with contextlib.suppress(OSError):
                    os.write(self._answers_writer, line.encode())
