"""Samples the training thread while a part of a step runs well over its usual time."""

import statistics
import time
from collections import Counter

from megatron.hotpath.formats import frames
from megatron.hotpath.formats.pulse import SlowStep
from megatron.hotpath.job.recording.watch import threads
from megatron.hotpath.job.recording.watch.progress import Progress
from megatron.hotpath.job.step import phases

SAMPLE_SECONDS = 0.02
MOST_SAMPLES = 100  # in a step
MOST_STEPS = 1000  # in an attempt
_SLACK_SECONDS = 0.1
_FRAMES = 24


class Sampler:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._left = MOST_STEPS
        self._marks: list[float] = []  # of the step being sampled
        self._step = 0
        self._samples: list[tuple[str, list[str]]] = []

    def sample(self, now: float) -> bool:
        """Whether it took one, and so should be called again soon."""
        progress, marks = self._progress, self._progress.marks
        index = len(marks) - 1
        overdue = now - marks[index] - _SLACK_SECONDS
        if overdue < 0 or not self._left or not progress.ordinary:
            return False
        usual = [m[index + 1] - m[index] for m in list(progress.usual) if index + 1 < len(m)]
        if not usual or overdue < 1.5 * statistics.median(usual):
            return False
        if marks is not self._marks:
            self._marks, self._step, self._samples = marks, phases.step, []
        stack = threads.training_stack(progress.thread)
        if len(self._samples) >= MOST_SAMPLES or threads.is_waiting(stack):
            return False
        self._samples.append((progress.phase, stack[-_FRAMES:]))
        return True

    def finished_step(self) -> SlowStep | None:
        """The step that was sampled, once it has ended."""
        if self._marks is self._progress.marks:
            return None
        samples, self._samples = self._samples, []  # first, as the closing thread asks too
        if not samples:
            return None
        extra = self._marks[-1] - self._marks[0] - (self._progress.step_seconds or 0)
        if extra < _SLACK_SECONDS:
            return None
        self._left -= 1
        functions = [frames.function_of(frames.own_line(stack)) for _, stack in samples]
        ((commonest, matching),) = Counter(functions).most_common(1)
        phase, stack = samples[functions.index(commonest)]
        return SlowStep(
            step=self._step,
            time=time.time(),
            extra_ms=round(1000 * extra, 1),
            phase=phase,
            samples=len(samples),
            matching=matching,
            stack=stack,
        )
