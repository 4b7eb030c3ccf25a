"""A run's memory: its peaks by rank, by attempt and by period, and its course over the steps."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec
import numpy as np

from megatron.hotpath.analysis.grids import Series, max_over_ranks
from megatron.hotpath.analysis.sources.records.attempts import Attempt
from megatron.hotpath.analysis.sources.records.rank_file import RankAttempt
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.formats import memory as stored
from megatron.hotpath.formats import pulse

_decode = msgspec.json.Decoder(stored.Peaks).decode
_NEAR = 0.99  # a bound counts as exact if this share of it was seen
_NOTABLY_HIGHER = 1.05
FIRST_STEP = "start-up, loading or the first step"  # all that an older record can tell


@dataclass(frozen=True)
class Memory:
    """A rank's peak GPU memory, in bytes."""

    rank: int
    allocated: int
    reserved: int
    total: int
    headroom: int  # what neither torch's allocator, NCCL nor another user of the GPU holds


@dataclass(frozen=True)
class PeriodPeak:
    """The highest peak of any rank in one period, in bytes. The field names are JSON keys."""

    rank: int  # the rank with most allocated, or on a CPU with most host memory
    allocated: int | None
    reserved: int | None
    exact: bool  # otherwise an earlier peak hides this one, and those two are upper bounds
    host: int | None  # of a rank and its child processes


@dataclass(frozen=True)
class AttemptMemory:
    """The peaks of one attempt, in bytes. The field names are JSON keys."""

    attempt: int
    allocated: int | None
    reserved: int | None
    peak_in: str | None  # the period that set `allocated`
    # The share by which `allocated` exceeds that of the attempt before, if it has the same layout
    # and the difference is notable.
    above_previous: float | None
    periods: dict[str, PeriodPeak]  # empty for an older record, or without the watchdog


@dataclass(frozen=True)
class MemoryByStep:
    """The highest figure of any rank in each step, in bytes. A series that is unknown is absent."""

    gpu: dict[str, Series]
    host: dict[str, Series]


def by_rank(run: Run) -> list[Memory]:
    names = "allocated_bytes", "reserved_bytes", "other_gpu_bytes"
    peaks = zip(*(map(int, max_over_ranks(run.counts[name].T)) for name in names), strict=True)
    return [
        Memory(start.rank, allocated, reserved, total, max(0, total - reserved - other))
        for start, (allocated, reserved, other) in zip(run.starts, peaks, strict=True)
        if reserved and (total := start.gpu_bytes)
    ]


def by_step(run: Run) -> MemoryByStep:
    counts = run.counts
    gpu = {
        "reserved, peak so far": counts["reserved_bytes"],
        "allocated, peak so far": counts["allocated_bytes"],
        "held between steps": counts["held_bytes"],
    }
    host = {
        "a rank and its workers": counts["host_bytes"] + counts["workers_bytes"],
        "its workers alone": counts["workers_bytes"],
    }
    highest = ({name: max_over_ranks(grid) for name, grid in each.items()} for each in (gpu, host))
    return MemoryByStep(
        *({name: run.in_each_step(s) for name, s in each.items() if s.any()} for each in highest)
    )


def by_attempt(run: Run) -> list[AttemptMemory]:
    """Return the peaks of every attempt in the folder, over all of its steps."""
    ranks = {part.start.rank for attempt in run.attempts for part in attempt.parts}
    lines = {rank: _read(run, rank) for rank in ranks}
    found: list[AttemptMemory] = []
    before: tuple[Attempt, int] | None = None
    for attempt in run.attempts:
        by_ranks = {p.start.rank: _periods(p, lines[p.start.rank]) for p in attempt.parts}
        periods = {
            period: _highest(peaks)
            for period in stored.PERIODS
            if (peaks := {rank: own[period] for rank, own in by_ranks.items() if period in own})
        }
        allocated, reserved = (
            max(
                [part.last_count(f"{name}_bytes") for part in attempt.parts]
                + [getattr(peak, name) or 0 for peak in periods.values()]
            )
            for name in ("allocated", "reserved")
        )
        above = None
        if before and before[0].is_laid_out_as(attempt) and allocated > _NOTABLY_HIGHER * before[1]:
            above = allocated / before[1] - 1
        if allocated and attempt.steps > 2:  # an attempt's second step is its first full one
            before = attempt, allocated
        if allocated or periods:
            peak_in = _peak_in(attempt, periods, allocated)
            sizes = allocated or None, reserved or None
            found.append(AttemptMemory(attempt.number, *sizes, peak_in, above, periods))
    return found


def _read(run: Run, rank: int) -> list[stored.Peaks]:
    path, found = pulse.file_of(run.directory / pulse.FOLDER, rank, "memory"), {}
    with contextlib.suppress(OSError):
        for line in path.read_bytes().splitlines() if path.is_file() else ():
            with contextlib.suppress(ValueError, RecursionError):
                if (peaks := _decode(line)).format == stored.FORMAT:
                    found[peaks.started] = peaks
    return list(found.values())


def _periods(part: RankAttempt, lines: Iterable[stored.Peaks]) -> dict[str, stored.Peak]:
    start = part.start
    own = [
        each
        for each in lines
        if each.attempt == start.job and (start.launched or 0) - 1 <= each.started <= start.time
    ]
    if not own:
        return {}
    periods = dict(max(own, key=lambda each: each.started).periods)
    # A job that is running, or was killed, has run steps since it last wrote its peaks.
    steps = msgspec.structs.replace(periods.get(stored.STEPS, stored.Peak()))
    if (peak := part.last_count("allocated_bytes")) > max(
        (each.allocated for each in periods.values()), default=0
    ) / _NEAR:
        steps.allocated = steps.reached = peak
        steps.reserved = part.last_count("reserved_bytes")
    steps.host = max(steps.host, part.last_count("host_bytes") + part.last_count("workers_bytes"))
    return periods | ({stored.STEPS: steps} if steps != stored.Peak() else {})


def _highest(peaks: dict[int, stored.Peak]) -> PeriodPeak:
    rank = max(peaks, key=lambda rank: (peaks[rank].allocated, peaks[rank].host))
    allocated = peaks[rank].allocated
    return PeriodPeak(
        rank,
        allocated or None,
        max(each.reserved for each in peaks.values()) or None,
        max(each.reached for each in peaks.values()) >= _NEAR * allocated,
        max(each.host for each in peaks.values()) or None,
    )


def _peak_in(attempt: Attempt, periods: dict[str, PeriodPeak], allocated: int) -> str | None:
    if not allocated:
        return None
    exact = {name: peak.allocated or 0 for name, peak in periods.items() if peak.exact}
    if exact and max(exact.values()) >= _NEAR * allocated:
        return max(exact, key=lambda name: exact[name])
    first = np.max([part.first_count("allocated_bytes") for part in attempt.parts])
    return FIRST_STEP if first >= allocated and not periods else None
