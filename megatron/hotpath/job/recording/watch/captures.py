"""Obeys `hotpath capture`. Each rank acts alone, in the steps that the request names, and answers
in a file. So a rank that hears of it late leaves no other waiting.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from megatron.hotpath.base import console
from megatron.hotpath.formats import pulse, request
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.formats.request import Answer, Request
from megatron.hotpath.job.recording.watch import files, threads
from megatron.hotpath.job.recording.watch.watchdog import Watchdog
from megatron.hotpath.job.step import phases


class Captures(phases.Listener):
    order = phases.Order.CAPTURE

    def __init__(
        self,
        watchdog: Watchdog,
        conflict: Callable[[Request], str],
        model: Callable[[], list[Any]] = list,
    ) -> None:
        """`conflict` says why this job cannot take a capture, if it cannot."""
        self._watchdog, self._conflict, self._model = watchdog, conflict, model
        self._path = watchdog.directory / pulse.FOLDER / request.FILE_NAME
        self._known: bytes | None = None
        self._warned = False
        self._waiting: Request | None = None
        self._active: tuple[Request, Any] | None = None  # and its window
        watchdog.on_poll = self._poll

    def _poll(self) -> None:
        """On the watchdog's thread. What is there at the first look was for an earlier attempt."""
        known, data = self._known, b""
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
        self._known = data
        if asked is None or known is None:
            return
        if asked.ranks and self._watchdog.pulse.rank not in asked.ranks:
            return
        if asked.kind == "stacks":  # from here, so that a hung rank answers too
            stack = threads.training_stack(self._watchdog.progress.thread)
            self._answer(asked, stack=stack, stall=self._watchdog.stall())
        elif self._active or self._waiting:
            self._answer(asked, refusal="it is busy with an earlier capture")
        else:
            self._waiting = asked

    def enter(self, phase: Phase) -> None:
        if phase is Phase.ITERATION and (asked := self._waiting):
            late = phases.step >= asked.first_step
            if (
                why := "it heard of the request too late; ask again"
                if late
                else self._conflict(asked)
            ):
                self._answer(asked, refusal=why)
            else:
                self._active = asked, self._window(asked)
                phases.add(self._active[1])
            self._waiting = None

    def exit(self, phase: Phase) -> None:
        if phase is Phase.ITERATION and self._active:
            asked = self._active[0]
            if phases.step >= asked.first_step + asked.steps - 1:
                self.close()

    def close(self) -> None:
        active, self._active = self._active, None
        if active:
            asked, window = active
            phases.remove(window)
            window.close()
            if phases.step < asked.first_step:
                self._answer(asked, refusal="the job ended first")
            elif asked.kind == "profile":
                self._answer(asked, refusal=window.lost)

    def _window(self, asked: Request) -> Any:
        steps = range(asked.first_step, asked.first_step + asked.steps)
        if asked.kind == "audit":
            from megatron.hotpath.job.recording.audit.window import AuditWindow

            return AuditWindow(steps, deliver=lambda lines: self._answer(asked, audit=lines))
        if asked.kind == "modules":
            from megatron.hotpath.job.recording.modules import ModuleWindow

            return ModuleWindow(
                steps,
                self._model(),
                lambda rows: self._answer(asked, modules=[request.Module(*row) for row in rows]),
            )
        from megatron.hotpath.job.recording.profiling import Profile, ProfileWindow

        folder = request.results_of(self._watchdog.directory, asked)
        return ProfileWindow(Profile("torch", steps, stacks=True, folder=folder))

    def _answer(self, asked: Request, **found: Any) -> None:
        rank, phase = self._watchdog.pulse.rank, self._watchdog.progress.phase
        answer = Answer(format=request.FORMAT, rank=rank, step=phases.step, phase=phase, **found)
        path = request.answer_file(request.results_of(self._watchdog.directory, asked), rank)

        def write(_: files.Files) -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(files.encode(answer))

        self._watchdog.later(write)
