"""Counts the lines at which the training thread works, in a loop on Core.

A rank that is slow in every step has no slow step to sample. Its counts still differ from its
peers', so the report can name the line.
"""

from collections import Counter

from megatron.hotpath.formats import frames, pulse
from megatron.hotpath.job.monitors.watchdog import rank_stacks
from megatron.hotpath.job.monitors.watchdog.progress import Progress
from megatron.hotpath.job.step import phases

_QUICK_SAMPLES = 150  # so many come in quick succession, so that a short job has enough
_MOST_LINES = 1000


class LineCounts:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._in_steps: Counter[str] = Counter()
        self._outside: Counter[str] = Counter()
        self._samples = 0

    def sample(self) -> bool:
        """Take one of the first samples, after the warm-up. Return whether more of them are due."""
        if not (phases.thread and self._progress.usual) or self._samples >= _QUICK_SAMPLES:
            return False
        self._count(rank_stacks.training_stack(self._progress.thread))
        return True

    def _count(self, stack: list[str]) -> None:
        in_step, is_outside = self._progress.ordinary, not phases.stack
        self._samples += 1
        if stack and (in_step or is_outside) and not rank_stacks.is_waiting(stack):
            counts = self._in_steps if in_step else self._outside
            if (line := frames.own_line(stack)) in counts or len(counts) < _MOST_LINES:
                counts[line] += 1

    def add_to(self, heartbeat: pulse.Heartbeat) -> None:
        """Count the heartbeat's own stack, which gives the later samples, and add the counts."""
        if self._progress.usual and not (heartbeat.ending or heartbeat.failure):
            self._count(heartbeat.stack)
        # Copy them first, since the sampling thread may add a line meanwhile.
        heartbeat.lines_in_steps, heartbeat.lines_outside = (
            dict(counts.copy().most_common(pulse.MOST_LINES))
            for counts in (self._in_steps, self._outside)
        )
        heartbeat.samples = self._samples
