"""Serves `hotpath capture`: polls for a request, takes the capture, and writes the answer.

Each rank acts alone, in the steps that the request names, and answers in a file. So a rank that
sees the request late leaves no other rank waiting.
"""

import contextlib
import functools
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import torch

from megatron.hotpath.base import console, settings
from megatron.hotpath.formats import pulse, request
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.formats.request import Answer, MemoryUse, Request
from megatron.hotpath.job.loops import CORE, Loop
from megatron.hotpath.job.loops.profile import Profile
from megatron.hotpath.job.monitors.capture import layers, memory
from megatron.hotpath.job.monitors.profiler.window import ProfileWindow, why_it_would_stay_attached
from megatron.hotpath.job.monitors.watchdog import files, rank_stacks
from megatron.hotpath.job.monitors.watchdog.watchdog import Watchdog
from megatron.hotpath.job.step import phases


def _conflict(loop: Loop, asked: Request) -> str:
    """Return why this job cannot take the capture, or "" if it can."""
    profile, audited = loop.profile(), settings.current.audit_steps or range(0)
    if asked.kind == "profile" and profile.tool == "nsys" and profile.on_this_rank:
        return "it may be running under Nsight Systems, which allows no second profiler"
    if asked.kind == "profile" and torch.autograd._profiler_enabled():
        return "a profiler is running in it already"
    if asked.kind == "profile" and (why := why_it_would_stay_attached()):
        return why
    if asked.kind == "modules" and (why := layers.obstacle(loop.layers())):
        return why
    if asked.kind == "memory" and (why := memory.obstacle()):
        return why
    # A profile starts a step early, whether it is ours or the job's.
    steps = range(asked.first_step - 1, asked.first_step + asked.steps + 1)
    if any(step in audited or (profile.on_this_rank and step in profile.steps) for step in steps):
        return "its flags ask for an audit or a profile in those steps"
    last = loop.setting("train", "train_iters")
    return f"it ends at step {last}" if last and asked.first_step > last else ""


class _Capture(NamedTuple):
    request: Request
    window: Any  # the listener that watches the captured steps


class Captures(phases.Listener):
    order = phases.Order.SETUP

    _loop: Loop  # set by `serving`

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._path = watchdog.directory / pulse.FOLDER / request.FILE_NAME
        self._last_read: bytes | None = None
        self._warned = False
        self._pending: Request | None = None
        self._active: _Capture | None = None
        watchdog.on_poll = self._poll

    @contextlib.contextmanager
    def serving(self, loop: Loop) -> Iterator[None]:
        """Take captures of this loop's steps. Requests for stacks are answered at any time."""
        self._loop = loop
        with phases.listening(self), contextlib.closing(self):
            yield

    def _poll(self) -> None:
        """Read the request file, on the watchdog's thread.

        A request that is already there at the first poll was for an earlier attempt, and is
        ignored.
        """
        known, data = self._last_read, b""
        try:
            data = request.read(self._path, known or b"")
            asked = msgspec.json.decode(data, type=Request) if data and data != known else None
        except FileNotFoundError:
            asked = None
        except (OSError, msgspec.DecodeError) as error:
            asked = None
            if not self._warned:
                self._warned = True
                console.say(f"warning: ignoring {str(self._path)!r}: {error}")
        self._last_read = data
        if asked is None or known is None:
            return
        if asked.ranks and self._watchdog.heartbeat.rank not in asked.ranks:
            return
        if asked.kind == "stacks":  # answer from this thread, so that a hung rank answers too
            stack = rank_stacks.training_stack(self._watchdog.progress.thread)
            self._answer(asked, stack=stack, stall=self._watchdog.snapshot())
        elif self._active or self._pending:
            self._answer(asked, refusal="it is busy with an earlier capture")
        else:
            self._pending = asked

    def enter(self, phase: Phase) -> None:
        active = self._active and self._active.request
        if phase is Phase.ITERATION and active and phases.step >= active.first_step + active.steps:
            self.close()
        if phase is Phase.ITERATION and (asked := self._pending):
            late = phases.step >= asked.first_step
            why = "it saw the request too late; ask again" if late else _conflict(self._loop, asked)
            if why:
                self._answer(asked, refusal=why)
            else:
                self._active = _Capture(asked, self._window(asked))
                phases.add(self._active.window)
            self._pending = None

    def exit(self, phase: Phase) -> None:
        if phase is Phase.ITERATION and self._active:
            asked = self._active.request
            goes_on = asked.kind == "audit" and self._loop is CORE  # until the next step begins
            if phases.step >= asked.first_step + asked.steps - 1 and not goes_on:
                self.close()

    def close(self) -> None:
        active, self._active = self._active, None
        if active:
            asked, window = active
            phases.remove(window)
            window.close()
            if phases.step < asked.first_step:
                self._answer(asked, refusal="the job ended first")
            elif asked.kind == "profile" or (asked.kind == "memory" and window.lost):
                self._answer(asked, refusal=window.lost)

    def _window(self, asked: Request) -> Any:
        steps = range(asked.first_step, asked.first_step + asked.steps)
        if asked.kind == "audit":
            from megatron.hotpath.job.monitors.audit.window import AuditWindow

            return AuditWindow(
                steps,
                self._loop.framework,
                lambda lines, digest: self._answer(asked, audit=lines, audit_digest=digest),
            )
        if asked.kind == "modules":
            return layers.ModuleWindow(
                steps, self._loop, lambda rows: self._answer(asked, modules=rows)
            )
        if asked.kind == "memory":
            return memory.MemoryWindow(steps, functools.partial(self._save_snapshot, asked))
        folder = request.results_of(self._watchdog.directory, asked)
        return ProfileWindow(Profile("torch", steps, stacks=True, folder=folder))

    def _save_snapshot(self, asked: Request, snapshot: memory.Snapshot, use: MemoryUse) -> None:
        folder = request.results_of(self._watchdog.directory, asked)

        def write(_: files.WatchFiles) -> None:
            folder.mkdir(parents=True, exist_ok=True)
            with request.snapshot_file(folder, self._watchdog.heartbeat.rank).open("wb") as file:
                pickle.dump(snapshot, file)

        self._watchdog.submit(write)
        self._answer(asked, memory=use)

    def _answer(self, asked: Request, **found: Any) -> None:
        rank, phase = self._watchdog.heartbeat.rank, self._watchdog.progress.phase
        answer = Answer(format=request.FORMAT, rank=rank, step=phases.step, phase=phase, **found)
        path = request.answer_file(request.results_of(self._watchdog.directory, asked), rank)

        def write(_: files.WatchFiles) -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(files.encode(answer))

        self._watchdog.submit(write)
