"""Looks at the training thread once a second, and three times as often once it has stalled.

It touches no file, so that a hung disk cannot make a healthy rank look frozen.
"""

import time
from collections.abc import Callable

from megatron.hotpath.formats import frames
from megatron.hotpath.formats.pulse import BEAT_SECONDS
from megatron.hotpath.job.recording.watch import threads
from megatron.hotpath.job.recording.watch.files import Task
from megatron.hotpath.job.recording.watch.frozen import LastWords
from megatron.hotpath.job.recording.watch.progress import Progress
from megatron.hotpath.job.recording.watch.sampler import SAMPLE_SECONDS, Sampler

TICK_SECONDS = 1.0  # waking up is most of the watchdog's cost
_ALERT_TICK_SECONDS = 1 / 3
_HUNG_DISK_SECONDS = 4 * BEAT_SECONDS  # without a beat. Writing stacks there could keep the GIL
_FEW_STACKS = 8  # a loop that polls, or spins, has no more
_BUILDING_A_GRAPH = (" in capture_end", " in instantiate")


class Lookout:
    def __init__(
        self, progress: Progress, last_words: LastWords, later: Callable[[Task], None]
    ) -> None:
        self.moved = self.written = time.monotonic()
        self._progress, self._last_words, self._later = progress, last_words, later
        self._sampler = Sampler(progress)
        self._seen: set[tuple[str, ...]] = set()  # since the last phase began or ended
        self._building = False

    @property
    def at_rare_work(self) -> bool:
        """Such as compiling again or capturing graphs, which no earlier step has timed."""
        return self._building or len(self._seen) > _FEW_STACKS

    def tick(self) -> float:
        """Returns the seconds until the next."""
        now = time.monotonic()
        self._last_words.put_off(disarm=now - self.written > _HUNG_DISK_SECONDS)

        moving = now - self._progress.marks[-1] < BEAT_SECONDS
        if moving:
            self._seen, self._building = set(), False
        elif stack := tuple(map(frames.function_of, threads.training_stack(self._progress.thread))):
            # Compiling, or building a dataset, goes through ever new functions. A hang does not.
            if self._seen and stack not in self._seen:
                self.moved = now
            self._seen.add(stack)
            self._building = stack[-1].endswith(_BUILDING_A_GRAPH)

        self.hand_over_slow_step()
        if self._sampler.sample(now):
            return SAMPLE_SECONDS
        return TICK_SECONDS if moving and not self._progress.stalled_lately else _ALERT_TICK_SECONDS

    def hand_over_slow_step(self) -> None:
        if slow := self._sampler.finished_step():
            self._later(lambda files: files.add(slow))
