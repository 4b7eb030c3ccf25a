"""Samples the training thread's stack, to tell slow work from a hang and to explain slow steps.

The sampling thread touches no file, so that a hung disk cannot make a healthy rank look frozen.
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable

from megatron.hotpath.formats import frames
from megatron.hotpath.formats.pulse import HEARTBEAT_SECONDS, SlowStep
from megatron.hotpath.job.monitors.watchdog import rank_stacks
from megatron.hotpath.job.monitors.watchdog.files import FileTask
from megatron.hotpath.job.monitors.watchdog.line_counts import LineCounts
from megatron.hotpath.job.monitors.watchdog.progress import Progress
from megatron.hotpath.job.monitors.watchdog.sentinel import Sentinel
from megatron.hotpath.job.step import phases

TICK_SECONDS = 1.0  # waking up is most of the watchdog's cost
_ALERT_TICK_SECONDS = 1 / 3
_WARM_UP_TICK_SECONDS = 0.1
_FEW_STACKS = 8  # a loop that polls or spins shows no more different stacks than this
_BUILDING_A_GRAPH = (" in capture_end", " in instantiate")

# For a step that runs late:
SAMPLE_SECONDS = 0.02
MOST_SAMPLES = 100  # in a step
MOST_STEPS = 1000  # in an attempt
_SLACK_SECONDS = 0.1
_FRAMES = 24


class Sampler:
    """Looks at the training thread once a second, and three times as often after a stall."""

    def __init__(
        self, progress: Progress, sentinel: Sentinel, submit: Callable[[FileTask], None]
    ) -> None:
        self.last_new_stack = time.monotonic()
        self._progress, self._sentinel, self._submit = progress, sentinel, submit
        self._slow_steps = _SlowStepSampler(progress)
        self.lines = LineCounts(progress)
        self._stacks_seen: set[tuple[str, ...]] = set()  # since the last phase began or ended
        self._building_a_graph = False

    @property
    def is_compiling_or_capturing(self) -> bool:
        """Whether the step is doing one-off work, whose length no earlier step predicts."""
        return self._building_a_graph or len(self._stacks_seen) > _FEW_STACKS

    def tick(self) -> float:
        """Look at the training thread once, and return the seconds until the next look."""
        now = time.monotonic()
        self._sentinel.tick()

        moving = now - self._progress.marks[-1] < HEARTBEAT_SECONDS
        if moving:
            self._stacks_seen, self._building_a_graph = set(), False
        elif stack := tuple(
            map(frames.function_of, rank_stacks.training_stack(self._progress.thread))
        ):
            # Compiling, or building a dataset, goes through ever new functions. A hang does not.
            if self._stacks_seen and stack not in self._stacks_seen:
                self.last_new_stack = now
            self._stacks_seen.add(stack)
            self._building_a_graph = stack[-1].endswith(_BUILDING_A_GRAPH)

        self.submit_slow_step()
        if self._slow_steps.sample(now) or self.lines.sample():
            return SAMPLE_SECONDS
        if phases.thread and self._progress.in_step and not self._progress.usual:
            return _WARM_UP_TICK_SECONDS  # the quick samples of lines are about to begin
        return TICK_SECONDS if moving and not self._progress.stalled_lately else _ALERT_TICK_SECONDS

    def submit_slow_step(self) -> None:
        if slow := self._slow_steps.finished_step():
            self._submit(lambda files: files.append("slow", slow))


class _SlowStepSampler:
    """Samples the training thread while a part of a step runs well over its usual time."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._steps_left = MOST_STEPS
        self._marks: list[float] = []  # `Progress.marks` of the step being sampled
        self._step = 0
        self._samples: list[tuple[str, list[str]]] = []

    def sample(self, now: float) -> bool:
        """Take a sample if the step is late. Return True if so: the next one is then due soon."""
        progress, marks = self._progress, self._progress.marks
        index = len(marks) - 1
        overdue = now - marks[index] - _SLACK_SECONDS
        if overdue < 0 or not self._steps_left or not progress.ordinary:
            return False
        usual = [m[index + 1] - m[index] for m in list(progress.usual) if index + 1 < len(m)]
        if not usual or overdue < 1.5 * statistics.median(usual):
            return False
        if marks is not self._marks:
            self._marks, self._step, self._samples = marks, phases.step, []
        stack = rank_stacks.training_stack(progress.thread)
        if len(self._samples) >= MOST_SAMPLES or rank_stacks.is_waiting(stack):
            return False
        self._samples.append((progress.phase, stack[-_FRAMES:]))
        return True

    def finished_step(self) -> SlowStep | None:
        """Return the sampled step's line for the `.slow` file, once, after that step has ended."""
        if self._marks is self._progress.marks:
            return None
        # Take them at once: the thread that closes the watchdog calls this too.
        samples, self._samples = self._samples, []
        if not samples:
            return None
        extra = self._marks[-1] - self._marks[0] - (self._progress.step_seconds or 0)
        if extra < _SLACK_SECONDS:
            return None
        self._steps_left -= 1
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
