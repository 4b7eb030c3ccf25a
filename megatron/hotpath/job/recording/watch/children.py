"""A rank's child processes: loader workers, checkpoint writers, compilers.

Each one that multiprocessing forks gets a thread, which sends its stack when the rank asks. Asking
by signal would kill a child that has since started another program.
"""

import contextlib
import json
import mmap
import multiprocessing.util
import os
import sys
import threading
import time

import psutil

from megatron.hotpath.formats.pulse import Child
from megatron.hotpath.job.recording.watch import threads

_POLL_SECONDS = 0.5
_FRAMES = 16
_MOST = 64
_PIPE_BUF = 4096  # a write of no more than this is not mixed with another's


class Children:
    def __init__(self) -> None:
        self._question = mmap.mmap(-1, 1)  # shared with the children. It changes when we ask
        self._answers, self._answering = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        multiprocessing.util.register_after_fork(self, Children._listen)

    def describe(self) -> list[Child]:
        found = []
        for process in psutil.Process().children(recursive=True)[:_MOST]:
            with contextlib.suppress(psutil.Error):
                found.append(Child(process.pid, process.name(), process.status()))
        if found:
            self._read()  # late answers to the last question
            self._question[0] = (self._question[0] + 1) % 256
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

    def _listen(self) -> None:
        name, main = f"{threads.OURS}stack", threading.get_ident()
        threading.Thread(target=self._answer, args=[main], name=name, daemon=True).start()

    def _answer(self, thread: int) -> None:
        asked = self._question[0]
        while True:
            time.sleep(_POLL_SECONDS)
            if asked != (asked := self._question[0]):
                stack = threads.stack_of(sys._current_frames().get(thread))[-_FRAMES:]
                while len(line := json.dumps([os.getpid(), stack]) + "\n") > _PIPE_BUF:
                    del stack[0]
                with contextlib.suppress(OSError):
                    os.write(self._answering, line.encode())
