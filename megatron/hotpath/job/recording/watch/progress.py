"""The training thread's share of the watchdog: it notes when each phase begins and ends."""

import statistics
import sys
import threading
import time
import traceback
from collections import deque
from time import monotonic

from megatron.hotpath.formats import frames, pulse
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.step import phases

_ITERATION, _TRAIN_STEP = Phase.ITERATION, Phase.TRAIN_STEP
_OCCASIONAL = (Phase.CHECKPOINT, Phase.EVALUATION)
_MOST_MARKS = 100_000  # a loop of the user's own has no iteration to end the list
_STALL_SECONDS, _LATELY_STEPS = 0.3, 1000
_COMMUNICATION = ("gloo", "nccl", "connection", "distbackenderror", "distnetworkerror", "tcpstore")
_AGREED_STOP = "Stopping before the update"  # what deferred_checks.py raises on the other ranks


class Progress(phases.Listener):
    order = phases.Order.WATCHDOG

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.outside = pulse.START_UP  # the phase, when no step is under way
        self.marks = [monotonic()]  # in the step under way
        self.in_step = False
        self.steps_done = 0
        self.usual: deque[list[float]] = deque(maxlen=9)  # the marks of recent ordinary steps
        self.failure: pulse.Failure | None = None
        self._ordinary = False
        self._alert_until = 0  # a number of steps done
        self._being_handled = sys.exception()

    def enter(self, phase: Phase) -> None:
        self.failure = None  # the script has caught it
        if phase is _ITERATION:
            self.marks = [monotonic()]
            self.in_step, self._ordinary = True, self.steps_done > 0
        else:
            self.marks.append(monotonic())
            if phase in _OCCASIONAL:
                self._ordinary = False

    def exit(self, phase: Phase) -> None:
        marks = self.marks
        marks.append(monotonic())
        if (error := sys.exception()) is not self._being_handled:
            self.note(error)  # now, since the clean-up above may hang, or raise in its turn
        elif phase is _ITERATION:
            self.steps_done += 1
            if self._ordinary:
                last = self.usual[-1] if self.usual else marks
                if marks[-1] - marks[0] > last[-1] - last[0] + _STALL_SECONDS:
                    self._alert_until = self.steps_done + _LATELY_STEPS
                self.usual.append(marks)
        if phase is _ITERATION or len(marks) > _MOST_MARKS:
            self.in_step, self.marks = False, marks[-1:]

    def leave_the_loop(self) -> None:
        self.outside, self.marks = pulse.SHUTDOWN, [monotonic()]

    @property
    def phase(self) -> str:
        stack = phases.stack[:]
        inner = next(
            (phase for phase in stack if phase in _OCCASIONAL), stack[-1] if stack else None
        )
        if inner is None:
            return self.outside
        return Phase.OTHER.key if inner in (_ITERATION, _TRAIN_STEP) else inner.key

    @property
    def ordinary(self) -> bool:
        occasional = any(phase in _OCCASIONAL for phase in phases.stack[:])
        return self.in_step and bool(self.usual) and not occasional

    @property
    def stalled_lately(self) -> bool:
        return self.steps_done < self._alert_until

    @property
    def step_seconds(self) -> float | None:
        return (
            statistics.median([m[-1] - m[0] for m in usual])
            if (usual := list(self.usual))
            else None
        )

    def note(self, error: BaseException | None) -> None:
        """Keeps the first error of a step, and of a chain of errors the one that began it."""
        if self.failure or not isinstance(error, Exception):
            return
        chain: list[BaseException] = [error]
        while (earlier := chain[-1].__context__) and earlier not in chain:
            if chain[-1].__suppress_context__ and not chain[-1].__cause__:
                break
            chain.append(earlier)
        said = ["".join(traceback.format_exception_only(each)).strip()[:500] for each in chain]
        steps = traceback.walk_tb(chain[-1].__traceback__)
        self.failure = pulse.Failure(
            said[-1] + (f" (which led to {said[0]})" if chain[1:] else ""),
            phases.step,
            self.phase,
            time.time(),
            [frames.frame(f.f_code.co_filename, line, f.f_code.co_name) for f, line in steps],
            _AGREED_STOP in said[-1] or any(word in said[-1].lower() for word in _COMMUNICATION),
        )
