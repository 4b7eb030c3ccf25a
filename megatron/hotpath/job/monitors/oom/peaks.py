"""Keeps the peak memory of start-up, loading, steps, evaluation and saving apart.

Megatron logs torch's peak, so we never reset it. We read the allocator's counters where a period
begins or ends, and work out from two readings what the peak between them was, or at most was.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import torch

from megatron.hotpath.formats import memory
from megatron.hotpath.formats.memory import Peak, Peaks
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.monitors.watchdog.watchdog import Watchdog
from megatron.hotpath.job.step import host_gauge, phases

_FIRST_STEPS = 3  # take a reading after each of these, since a job may be killed before it saves
_WORTH_WRITING = 1.005  # write again when a figure has grown by this factor


class Counter(NamedTuple):
    """One of the allocator's counters, with torch's names."""

    current: int = 0
    peak: int = 0
    allocated: int = 0  # the sum of all increases

    def most_since(self, before: "Counter") -> int:
        """Return the most that the counter can have been since `before`."""
        if self.peak > before.peak:
            return self.peak
        bounds = [before.peak]
        if self.allocated >= max(
            1, before.allocated
        ):  # unless the sums were reset, or are not kept
            bounds.append(before.current + self.allocated - before.allocated)
        return max(min(bounds), before.current, self.current)


class Reading(NamedTuple):
    allocated: Counter = Counter()
    reserved: Counter = Counter()


def peak_between(before: Reading, after: Reading) -> Peak:
    reserved = after.reserved.most_since(before.reserved)
    allocated = min(reserved, after.allocated.most_since(before.allocated))
    new_peak = after.allocated.peak if after.allocated.peak != before.allocated.peak else 0
    reached = max(new_peak, before.allocated.current, after.allocated.current)
    return Peak(allocated, reserved, min(reached, allocated))


def _read() -> Reading | None:
    """Return the allocator's counters, or None if the job does not use torch's own allocator."""
    with contextlib.suppress(RuntimeError, KeyError):
        stats = torch.cuda.memory_stats_as_nested_dict()  # empty until CUDA is initialised
        counters = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        return Reading(*(Counter(*map(each.__getitem__, Counter._fields)) for each in counters))
    return None


class PeriodPeaks(phases.Listener):
    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._period: str | None = memory.START_UP  # None after the last step
        self._peaks = {period: Peak() for period in memory.PERIODS}
        self._written = {period: Peak() for period in memory.PERIODS}
        self._last = Reading()
        self._steps = 0
        self._outer_exception: BaseException | None = None
        self.at_rest = 0  # the bytes that were allocated after the latest of the first steps
        host_gauge.on_sample[:] = [self._note_host]

    @contextlib.contextmanager
    def during(self, period: str) -> Iterator[None]:
        outer, progress = self._period, self._watchdog.progress
        self._begin(period)
        progress.loading = period == memory.LOADING
        try:
            yield
        finally:
            self._begin(outer)
        progress.loading = False  # after an error it stays set, for the last heartbeat

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        self._steps, self._watchdog.progress.loading = 0, False
        self._begin(memory.STEPS)
        self.at_rest, self._outer_exception = self._last.allocated.current, sys.exception()
        try:
            with phases.listening(self):
                yield
        finally:
            self._begin(None)

    def exit(self, phase: Phase) -> None:
        if phase is Phase.ITERATION:
            self._steps += 1
            if self._steps >= _FIRST_STEPS:
                phases.remove(self)
            if sys.exception() is self._outer_exception:  # else the step's tensors are still held
                self._begin(self._period)
                self.at_rest = self._last.allocated.current

    def _begin(self, period: str | None) -> None:
        """Count the time since the last reading towards the period that now ends."""
        if now := _read():
            if self._period:
                kept, new = self._peaks[self._period], peak_between(self._last, now)
                kept.allocated = max(kept.allocated, new.allocated)
                kept.reserved = max(kept.reserved, new.reserved)
                kept.reached = max(kept.reached, new.reached)
            self._last = now
        self._period = period
        host_gauge.sample_soon()
        self._write_if_grown()

    def _note_host(self, sample: host_gauge.Sample) -> None:
        if period := self._period:
            peak = self._peaks[period]
            peak.host = max(peak.host, sample.own + sample.workers)

    def _write_if_grown(self) -> None:
        figures = msgspec.structs.astuple
        if not any(
            new > _WORTH_WRITING * old
            for period, peak in self._peaks.items()
            for new, old in zip(figures(peak), figures(self._written[period]), strict=True)
        ):
            return
        self._written = {period: Peak(*figures(peak)) for period, peak in self._peaks.items()}
        heartbeat = self._watchdog.heartbeat
        periods = {period: peak for period, peak in self._written.items() if peak != Peak()}
        line = Peaks(attempt=heartbeat.attempt, started=heartbeat.started, periods=periods)
        self._watchdog.submit(lambda files: files.append("memory", line))
