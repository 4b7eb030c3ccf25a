"""Two threads. One looks at the training thread and touches no file, so that a hung disk cannot
make a healthy rank look frozen. The other writes what it saw.
"""

import contextlib
import queue
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron.hotpath.base import console
from megatron.hotpath.formats import frames
from megatron.hotpath.formats.pulse import (
    BEAT_SECONDS,
    FROZEN_SECONDS,
    Pulse,
    Stall,
    Stream,
)
from megatron.hotpath.formats.request import POLL_SECONDS
from megatron.hotpath.job.recording.watch import calls, threads
from megatron.hotpath.job.recording.watch.activity import Activity
from megatron.hotpath.job.recording.watch.announcer import Announcer
from megatron.hotpath.job.recording.watch.children import Children
from megatron.hotpath.job.recording.watch.files import Files
from megatron.hotpath.job.recording.watch.frozen import LastWords
from megatron.hotpath.job.recording.watch.progress import Progress
from megatron.hotpath.job.recording.watch.sampler import SAMPLE_SECONDS, Sampler
from megatron.hotpath.job.step import phases

LEAST_LIMIT_SECONDS = 15
LIMIT_IN_STEPS = 7
TICK_SECONDS = 0.25
_CLOSE_SECONDS = 3
_REFRESH_BEATS = 4  # in a stall

type Task = Callable[[Files], None]


class Watchdog:
    """Make it on the training thread. `pulse` holds what does not change."""

    def __init__(self, directory: Path, pulse: Pulse, stream: Callable[[], Stream | None]) -> None:
        self.directory, self.pulse, self.progress = directory, pulse, Progress()
        self.on_poll: Callable[[], None] = lambda: None
        self._stream = stream
        self._children, self._activity, self._last_words = Children(), Activity(), LastWords()
        self._announcer = Announcer(directory, pulse.rank, pulse.world_size)
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._moved = self._worked = self._written = time.monotonic()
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
        self._closed = True
        phases.remove(self.progress)
        self._tasks.put(None)
        self._writer.join(_CLOSE_SECONDS)
        self._last_words.stop()

    def _start(self, name: str, target: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=target, name=threads.OURS + name, daemon=True)
        thread.start()
        return thread

    def _watch(self) -> None:
        progress, sampler = self.progress, Sampler(self.progress)
        seen: set[tuple[str, ...]] = set()
        woke = put_off = time.monotonic()
        pause = TICK_SECONDS
        while not self._closed:
            time.sleep(pause)
            before, woke = woke, time.monotonic()
            if woke - put_off > BEAT_SECONDS:
                # First of all: this waits for stacks that are being written, and keeps the GIL.
                was_frozen, put_off = woke - before > FROZEN_SECONDS - BEAT_SECONDS, woke
                disk_is_hung = not was_frozen and woke - self._written > FROZEN_SECONDS
                self._last_words.pause() if disk_is_hung else self._last_words.put_off()
                if was_frozen:
                    self.later(Files.clear_stacks)
            if slow := sampler.finished_step():
                self.later(lambda files, slow=slow: files.add(slow))  # type: ignore[misc]
            pause = SAMPLE_SECONDS if sampler.sample(woke) else TICK_SECONDS

            # Compiling, or building a dataset, goes through ever new functions. A hang does not.
            if woke - progress.marks[-1] < BEAT_SECONDS:
                seen.clear()
            else:
                stack = tuple(map(frames.function_of, threads.training_stack(progress.thread)))
                if seen and stack not in seen:
                    self._moved = woke
                seen.add(stack)

    def _write(self) -> None:
        files, polled = None, 0.0
        task: Task | None = self._beat
        while task is not None or self._closed:
            try:
                if files is None:
                    files = Files(self.directory, self.pulse.rank)
                    self._last_words.write_to(files.stacks)
                (task or self._beat)(files)
                if time.monotonic() - polled >= POLL_SECONDS and not self._closed:
                    polled = time.monotonic()
                    self.on_poll()
            except Exception as error:  # whatever it is, training goes on
                self._warn(f"write to {str(self.directory)!r}", error)
            if task is None:
                return
            if task == self._beat:
                self._written = time.monotonic()
            try:
                task = self._tasks.get(
                    timeout=max(0, self._written + BEAT_SECONDS - time.monotonic())
                )
            except queue.Empty:
                task = self._beat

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
        pulse.phase, pulse.ordinary = progress.phase, progress.ordinary
        pulse.stack = threads.training_stack(progress.thread)
        pulse.waiting = threads.is_waiting(pulse.stack)
        if pulse.ordinary or now - progress.marks[-1] < BEAT_SECONDS:
            self._activity.forget()
        elif signs := self._if_it_can(lambda: self._activity.since_last_call(pulse.waiting)):
            self._moved = now if signs.moved_bytes else self._moved
            self._worked = now if signs.working else self._worked
        last = max(self._moved, progress.marks[-1])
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
            self._warn("see all of a stall", error)
            return None

    def _warn(self, failed_to: str, error: Exception) -> None:
        if failed_to not in self._warned:
            self._warned.add(failed_to)
            with contextlib.suppress(OSError, ValueError):  # the log may be on the same full disk
                console.warn(
                    f"rank {self.pulse.rank}'s watchdog cannot {failed_to}: {error!r}. "
                    "Training goes on, but `hotpath status` may be wrong."
                )
