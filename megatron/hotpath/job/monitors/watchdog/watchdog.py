"""One rank's watchdog, which runs three threads.

One thread samples the training thread, one writes the heartbeat, and one does all other file work.
File work has its own thread because a sync, or the answer to a capture, can queue behind a
checkpoint for minutes, and must not delay the heartbeat.
"""

import contextlib
import functools
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron.hotpath.base import console, host_memory
from megatron.hotpath.formats.memory import HostMemory
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.formats.pulse import (
    HEARTBEAT_SECONDS,
    PATIENT_SECONDS,
    SHUTDOWN,
    GpuPosition,
    Heartbeat,
    StallSnapshot,
)
from megatron.hotpath.formats.record import model_names
from megatron.hotpath.formats.request import LEAD_SECONDS, POLL_SECONDS
from megatron.hotpath.job.loops import CORE
from megatron.hotpath.job.monitors.watchdog import flight_recorder, rank_stacks
from megatron.hotpath.job.monitors.watchdog.activity import Activity
from megatron.hotpath.job.monitors.watchdog.announcer import Announcer
from megatron.hotpath.job.monitors.watchdog.files import FaultDumper, FileTask, WatchFiles
from megatron.hotpath.job.monitors.watchdog.progress import Progress
from megatron.hotpath.job.monitors.watchdog.rank_stacks import ChildStacks
from megatron.hotpath.job.monitors.watchdog.sampler import TICK_SECONDS, Sampler
from megatron.hotpath.job.monitors.watchdog.sentinel import Sentinel
from megatron.hotpath.job.step import graph_capture, host_gauge, phases, threads

# A rank is stalled after the longer of these two without progress.
LEAST_LIMIT_SECONDS = 15
LIMIT_IN_STEPS = 7
_LIMIT_IN_GAPS = 3  # outside a step of a loop on Core, also this many times its longest stay there
_CALLS = {Phase.TRAIN_STEP, Phase.FORWARD, Phase.BACKWARD, Phase.GRAD_SYNC, Phase.OPTIMIZER}
_BUSY = 0.02  # a thread or child that uses more than this share of a core is working
_CLOSE_SECONDS = 3
_FAILURE_SECONDS = 1  # the longest that an error on Ray waits to be written
_REFRESH_HEARTBEATS = 4  # in a stall, a snapshot is renewed after this many heartbeats


class Watchdog:
    """Watches one rank. Create it on the training thread, with `heartbeat`'s fixed fields set."""

    def __init__(
        self, directory: Path, heartbeat: Heartbeat, gpu_position: Callable[[], GpuPosition | None]
    ) -> None:
        self.directory, self.heartbeat, self.progress = directory, heartbeat, Progress()
        self.on_poll: Callable[[], None] = lambda: None
        self._gpu_position = gpu_position
        self._children = ChildStacks()
        self._fault_dumper = FaultDumper()
        self._sentinel = Sentinel()
        self._activity = Activity(os.getpid(), _BUSY)
        self._children_lock = threading.Lock()
        self._announcer = Announcer(directory, heartbeat.rank, heartbeat.world_size)
        self._tasks: queue.SimpleQueue[FileTask | None] = queue.SimpleQueue()
        self._files: WatchFiles | None = None
        self._sampler = Sampler(self.progress, self._sentinel, self.submit)
        self._last_moved_bytes = self._last_worked = time.monotonic()
        # The time of the last progress, for the stall that `heartbeat.stall` describes.
        self._stalled_since: float | None = None
        self._closed, self._unsynced = threading.Event(), False
        self._write_now, self._failure_written = threading.Event(), threading.Event()
        self.progress.on_failure = self._on_failure
        self._last_polled = -math.inf
        self._warned: set[str] = set()
        self._until_closed = contextlib.ExitStack()

    def start(self) -> None:
        phases.add(self.progress)
        self._until_closed.enter_context(host_gauge.running())
        self._writers = (
            threads.start("heartbeat", self._run_heartbeats),
            threads.start("files", self._run_file_tasks),
        )
        threads.start("sampler", self._run_sampler)

    def submit(self, task: FileTask) -> None:
        """Queue a task for the thread that does the file work."""
        self._tasks.put(task)

    def snapshot(self) -> StallSnapshot:
        """Return the rank's threads, children, collectives and GPU position as they are now."""
        with self._children_lock:
            children = self._try(self._children.describe)
        return StallSnapshot(
            rank_stacks.all_stacks(),
            children or [],
            self._query_cuda(flight_recorder.snapshot),
            self._query_cuda(self._gpu_position),
        )

    def _query_cuda(self, query: Callable[[], Any]) -> Any:
        return self._try(lambda: graph_capture.outside_graph_capture(query))

    def close(self) -> None:
        """Stop the threads. Write a last heartbeat, unless the disk takes too long."""
        self._try(self._sampler.submit_slow_step)  # a slow step may have ended since the last tick
        self._sentinel.dismiss()
        self._closed.set()
        self._write_now.set()
        phases.remove(self.progress)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for writer in self._writers:
            writer.join(max(0, deadline - time.monotonic()))
        self._fault_dumper.stop()
        self._until_closed.close()

    def _run_sampler(self) -> None:
        while not self._closed.wait(self._try(self._sampler.tick) or TICK_SECONDS):
            pass
        self._sentinel.stop()

    def _run_heartbeats(self) -> None:
        self._write_or_warn(self._write_heartbeat)
        is_last = False
        while not is_last:
            self._write_now.wait(HEARTBEAT_SECONDS)
            self._write_now.clear()
            is_last = self._closed.is_set()
            self._write_or_warn(self._write_heartbeat)
        self._tasks.put(None)

    def _on_failure(self) -> None:
        """On Ray, hold an error until it is written: the driver that gets it kills its workers."""
        if self.heartbeat.in_ray and threading.current_thread() not in self._writers:
            self._failure_written.clear()
            self._write_now.set()
            self._failure_written.wait(_FAILURE_SECONDS)

    def _run_file_tasks(self) -> None:
        while task := self._tasks.get():
            if self._files:
                self._write_or_warn(functools.partial(task, self._files))

    def _sync_and_poll(self, files: WatchFiles) -> None:
        self._unsynced = False
        files.sync()
        if (now := time.monotonic()) - self._last_polled >= POLL_SECONDS:
            self._last_polled = now
            self.on_poll()

    def _open(self) -> WatchFiles:
        self._files = files = WatchFiles(self.directory, self.heartbeat.rank)
        self._fault_dumper.write_to(files.stacks)
        self.submit(
            lambda files: self._try(lambda: self._sentinel.start(files.stacks, host_gauge.ROOT))
        )
        return files

    def _write_or_warn(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # whatever the error, training goes on
            self._warn(f"write to {str(self.directory)!r}", error)

    def _write_heartbeat(self) -> None:
        files, heartbeat, progress = self._files or self._open(), self.heartbeat, self.progress
        if not threading.main_thread().is_alive():  # Python is waiting for other threads to end
            progress.note_error(getattr(sys, "last_exc", None))
        heartbeat.beat += 1
        heartbeat.joined = heartbeat.joined or dist.is_initialized()
        heartbeat.step, heartbeat.steps_done = phases.step, progress.steps_done
        heartbeat.step_seconds, heartbeat.failure = progress.step_seconds, progress.failure
        heartbeat.limit_seconds = max(
            LEAST_LIMIT_SECONDS, LIMIT_IN_STEPS * (heartbeat.step_seconds or 0)
        )
        heartbeat.loading = progress.loading
        self._note_host_memory()
        if heartbeat.limit_given:
            heartbeat.limit_seconds = min(heartbeat.limit_seconds, heartbeat.hang_seconds)
        if heartbeat.loop:
            self._note_a_loop_on_core()
        # After a failure or an exit, the heartbeat keeps the stall that may have led to it.
        if heartbeat.failure:
            heartbeat.stall = heartbeat.stall or StallSnapshot(
                calls=self._query_cuda(flight_recorder.snapshot)
            )
            idle = time.monotonic() - progress.marks[-1]
            heartbeat.idle_seconds = heartbeat.quiet_seconds = max(heartbeat.idle_seconds, idle)
        elif heartbeat.ending is None:
            self._update_heartbeat()
        if heartbeat.loop:
            self._sampler.lines.add_to(heartbeat)
        heartbeat.time = time.time()
        files.write_heartbeat(heartbeat)
        if heartbeat.failure and heartbeat.failure is progress.failure:
            self._failure_written.set()
        if not self._unsynced:
            self._unsynced = True
            self.submit(self._sync_and_poll)
        if not self._closed.is_set():
            self._announcer.on_heartbeat(heartbeat)

    def _note_a_loop_on_core(self) -> None:
        heartbeat, progress, models = self.heartbeat, self.progress, CORE.models[:]
        heartbeat.outside = not progress.in_step and progress.phase != SHUTDOWN
        if heartbeat.outside and CORE.running:
            expected = _LIMIT_IN_GAPS * progress.expected_gap
            heartbeat.limit_seconds = max(heartbeat.limit_seconds, expected)
        elif heartbeat.outside and CORE.ready_at and not heartbeat.limit_given:
            heartbeat.limit_seconds = PATIENT_SECONDS  # this may be the first rollout
        if models[1:] and phases.model <= len(models):
            heartbeat.model = model_names([m.has_value_head for m in models])[phases.model - 1]
        heartbeat.period_seconds = progress.period_seconds(LEAD_SECONDS)

    @functools.cached_property
    def _kills(self) -> host_memory.KillCounter:
        return host_memory.KillCounter(host_memory.kills_file(host_memory.cgroups(host_gauge.ROOT)))

    def _note_host_memory(self) -> None:
        heartbeat, sample, kills = self.heartbeat, host_gauge.latest, self._kills.recent()
        # After a failure, keep the sample from before it: a killed worker has freed its memory.
        if sample and not (heartbeat.failure and heartbeat.host_memory):
            heartbeat.host_memory = HostMemory(sample.own, sample.workers, *sample.limit)
        if heartbeat.host_memory:
            heartbeat.host_memory.recent_kills = kills

    def _update_heartbeat(self) -> None:
        heartbeat, progress, now = self.heartbeat, self.progress, time.monotonic()
        heartbeat.phase = progress.phase
        heartbeat.ordinary = progress.ordinary and not self._sampler.is_compiling_or_capturing
        heartbeat.stack = rank_stacks.training_stack(progress.thread)
        heartbeat.waiting = rank_stacks.is_waiting(heartbeat.stack)
        calls = _CALLS if CORE.running else {Phase.TRAIN_STEP}
        heartbeat.between_steps = calls.isdisjoint(phases.stack[:])
        heartbeat.awaits_file = False
        # Looking for work reads much of /proc, so skip it in a step that is on time.
        usual = heartbeat.step_seconds if heartbeat.ordinary and heartbeat.step_seconds else 0
        if now - progress.marks[-1] < HEARTBEAT_SECONDS + usual:
            self._activity.forget()
        else:
            self._look_for_work(now)
        last = max(self._last_moved_bytes, self._sampler.last_new_stack, progress.marks[-1])
        heartbeat.idle_seconds = max(0, now - last)
        if (
            heartbeat.idle_seconds < heartbeat.limit_seconds - 2 * HEARTBEAT_SECONDS
            or now - last < 1
        ):
            heartbeat.stall = self._stalled_since = None
        else:
            self._describe_the_stall(last, now)
        heartbeat.quiet_seconds = max(0, now - max(last, self._last_worked))

    def _look_for_work(self, now: float) -> None:
        heartbeat, ours = self.heartbeat, rank_stacks.native_ids_of_our_threads()
        signs = self._try(lambda: self._activity.since_last_call(heartbeat.waiting, ours))
        if signs is None:  # what we cannot see may be work
            self._last_worked = now
            return
        signs = signs._replace(
            awaits_file=signs.awaits_file or rank_stacks.polls_a_lock(heartbeat.stack)
        )
        heartbeat.awaits_file = signs.only_awaits_file
        if signs.moved_bytes and not heartbeat.ordinary:
            self._last_moved_bytes = now
        if signs.working or signs.moved_bytes or signs.awaits_file:
            self._last_worked = now

    def _describe_the_stall(self, since: float, now: float) -> None:
        before = self.heartbeat.stall if self._stalled_since == since else None
        if before and not before.moving and self.heartbeat.beat % _REFRESH_HEARTBEATS:
            return
        self.heartbeat.stall, self._stalled_since = self.snapshot(), since
        stall = self.heartbeat.stall
        began = [each and each.calls and each.calls.newest_ns for each in (before, stall)]
        stall.moving = before is None or began[0] != began[1]
        if before and stall.moving:
            self._last_worked = now

    def _try(self, read: Callable[[], Any]) -> Any:
        """Return `read()`, or warn and return None if it raises, as it may after a CUDA error.

        The heartbeats must go on, or this rank would be blamed.
        """
        try:
            return read()
        except Exception as error:
            self._warn("read all of the rank's state", error)
            return None

    def _warn(self, failed_to: str, error: Exception) -> None:
        if failed_to not in self._warned:
            self._warned.add(failed_to)
            with contextlib.suppress(OSError, ValueError):  # the log may be on the same full disk
                console.warn(
                    f"rank {self.heartbeat.rank}'s watchdog cannot {failed_to}: {error!r}. "
                    "Training goes on, but `hotpath status` may be wrong."
                )
