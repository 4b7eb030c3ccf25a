"""One rank's watchdog: a thread that looks, and one that writes the pulse."""

import contextlib
import math
import queue
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron.hotpath.base import console
from megatron.hotpath.formats.pulse import (
    BEAT_SECONDS,
    Pulse,
    Stall,
    Stream,
)
from megatron.hotpath.formats.request import POLL_SECONDS
from megatron.hotpath.job.recording.watch import calls, threads
from megatron.hotpath.job.recording.watch.activity import Activity
from megatron.hotpath.job.recording.watch.announcer import Announcer
from megatron.hotpath.job.recording.watch.children import Children
from megatron.hotpath.job.recording.watch.files import Files, Task
from megatron.hotpath.job.recording.watch.frozen import LastWords
from megatron.hotpath.job.recording.watch.lookout import TICK_SECONDS, Lookout
from megatron.hotpath.job.recording.watch.progress import Progress
from megatron.hotpath.job.step import phases

LEAST_LIMIT_SECONDS = 15
LIMIT_IN_STEPS = 7
_CLOSE_SECONDS = 3
_REFRESH_BEATS = 4  # in a stall


class Watchdog:
    """Make it on the training thread. `pulse` holds what does not change."""

    def __init__(self, directory: Path, pulse: Pulse, stream: Callable[[], Stream | None]) -> None:
        self.directory, self.pulse, self.progress = directory, pulse, Progress()
        self.on_poll: Callable[[], None] = lambda: None
        self._stream = stream
        self._children, self._activity, self._last_words = Children(), Activity(), LastWords()
        self._announcer = Announcer(directory, pulse.rank, pulse.world_size)
        self._tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self._files: Files | None = None
        self._lookout = Lookout(self.progress, self._last_words, self.later)
        self._moved = self._worked = time.monotonic()
        self._stalled_since: float | None = None  # the progress that `pulse.stall` describes
        self._closed = False
        self._warned: set[str] = set()

    def start(self) -> None:
        phases.add(self.progress)
        self._writer = self._start("pulse", self._write)
        self._start("watch", self._watch)

    def later(self, task: Task) -> None:
        """Have the writing thread do it."""
        self._tasks.put(task)

    def stall(self) -> Stall:
        parts = self._children.describe, calls.now, self._stream
        children, begun, stream = map(self._if_it_can, parts)
        return Stall(threads.all_stacks(), children or [], begun, stream)

    def close(self) -> None:
        """Write a last pulse, if the disk takes it soon."""
        self._if_it_can(self._lookout.hand_over_slow_step)  # one since the last tick
        self._closed = True
        phases.remove(self.progress)
        self.later(lambda files: None)  # to wake it
        self._writer.join(_CLOSE_SECONDS)
        self._last_words.stop()

    def _start(self, name: str, target: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=target, name=threads.OURS + name, daemon=True)
        thread.start()
        return thread

    def _watch(self) -> None:
        while not self._closed:
            time.sleep(self._if_it_can(self._lookout.tick) or TICK_SECONDS)

    def _write(self) -> None:
        polled = -math.inf
        while not self._closed:
            self._with_files(self._beat)
            self._lookout.written = now = time.monotonic()
            if now - polled >= POLL_SECONDS:
                polled = now
                self._with_files(lambda files: self.on_poll())
            with contextlib.suppress(queue.Empty):
                while (left := now + BEAT_SECONDS - time.monotonic()) > 0 and not self._closed:
                    self._with_files(self._tasks.get(timeout=left))
        while not self._tasks.empty():
            self._with_files(self._tasks.get())
        self._with_files(self._beat)

    def _with_files(self, task: Task) -> None:
        try:
            if self._files is None:
                self._files = Files(self.directory, self.pulse.rank)
                self._last_words.write_to(self._files.stacks)
            task(self._files)
        except Exception as error:  # whatever it is, training goes on
            self._warn(f"write to {str(self.directory)!r}", error)

    def _beat(self, files: Files) -> None:
        pulse, progress = self.pulse, self.progress
        if not threading.main_thread().is_alive():  # Python is waiting for other threads to end
            progress.note(getattr(sys, "last_exc", None))
        pulse.beat += 1
        pulse.joined = pulse.joined or dist.is_initialized()
        pulse.step, pulse.steps_done = phases.step, progress.steps_done
        pulse.step_seconds, pulse.failure = progress.step_seconds, progress.failure
        if not pulse.limit_given:
            usual = pulse.step_seconds or 0
            pulse.limit_seconds = max(LEAST_LIMIT_SECONDS, LIMIT_IN_STEPS * usual)
        # After a failure or an end, the pulse keeps the stall that may have led to it.
        if pulse.failure:
            pulse.stall = pulse.stall or Stall(calls=self._if_it_can(calls.now))
            idle = time.monotonic() - progress.marks[-1]
            pulse.idle_seconds = pulse.quiet_seconds = max(pulse.idle_seconds, idle)
        elif pulse.ending is None:
            self._look()
        pulse.time = time.time()
        files.beat(pulse)
        if not self._closed:
            self._announcer.consider(pulse)

    def _look(self) -> None:
        pulse, progress, now = self.pulse, self.progress, time.monotonic()
        pulse.phase = progress.phase
        pulse.ordinary = progress.ordinary and not self._lookout.at_rare_work
        pulse.stack = threads.training_stack(progress.thread)
        pulse.waiting = threads.is_waiting(pulse.stack)
        if pulse.ordinary or now - progress.marks[-1] < BEAT_SECONDS:
            self._activity.forget()
        elif signs := self._if_it_can(lambda: self._activity.since_last_call(pulse.waiting)):
            self._moved = now if signs.moved_bytes else self._moved
            self._worked = now if signs.working else self._worked
        last = max(self._moved, self._lookout.moved, progress.marks[-1])
        pulse.idle_seconds = max(0, now - last)
        pulse.quiet_seconds = max(0, now - max(last, self._worked))
        if pulse.idle_seconds < pulse.limit_seconds - 2 * BEAT_SECONDS or now - last < 1:
            pulse.stall = self._stalled_since = None
        elif self._stalled_since != last or pulse.beat % _REFRESH_BEATS == 0:
            pulse.stall, self._stalled_since = self.stall(), last

    def _if_it_can(self, look: Callable[[], Any]) -> Any:
        """After a CUDA error, say. The pulse must go on, or this rank would be blamed."""
        try:
            return look()
        except Exception as error:
            self._warn("see everything", error)
            return None

    def _warn(self, failed_to: str, error: Exception) -> None:
        if failed_to not in self._warned:
            self._warned.add(failed_to)
            with contextlib.suppress(OSError, ValueError):  # the log may be on the same full disk
                console.warn(
                    f"rank {self.pulse.rank}'s watchdog cannot {failed_to}: {error!r}. "
                    "Training goes on, but `hotpath status` may be wrong."
                )
