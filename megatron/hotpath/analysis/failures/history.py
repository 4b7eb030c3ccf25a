"""Reads what the failed rank recorded of its memory, in the attempt that failed."""

import contextlib
from typing import NamedTuple

import numpy as np

from megatron.hotpath.analysis.diagnosis import growth
from megatron.hotpath.analysis.sources.records.rank_file import (
    ALL_STEPS,
    RankAttempt,
    Wanted,
    read_rank_file,
)
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.formats import record
from megatron.hotpath.formats.advice.setup import Setup
from megatron.hotpath.formats.phases import PHASES
from megatron.hotpath.liveness.pulses import Job

_MOST_STEPS = 100_000
_FEWEST_STEPS = 3  # fewer than for a finding, since a fast leak ends a job in a few steps


class History(NamedTuple):
    setup: Setup  # the whole job's, from rank 0
    start: record.Start | None = None  # None if this attempt left no record
    last_step: int | None = None
    gpu: growth.Growth | None = None
    host: growth.HostGrowth | None = None
    # The pages that the rank first touched in a usual step, if the record has no host memory.
    touched_bytes: int = 0
    host_bytes: int = 0  # of the rank and its children, in its last recorded step


def _failed_attempt(job: Job, rank: int, steps: range) -> RankAttempt | None:
    parts = []
    with contextlib.suppress(OSError, UsageError):
        if rank in job.heartbeats and (path := job.directory / record.file_name(rank)).is_file():
            parts = read_rank_file(path, Wanted(steps)).parts
    # Both times are by the rank's own clock.
    return parts[-1] if parts and parts[-1].start.time >= job.heartbeats[rank].started else None


def setup(job: Job) -> Setup:
    """Return the failed attempt's setup, which has only the loop if rank 0 left no record."""
    first = _failed_attempt(job, 0, range(0))
    loop = next((each.loop for each in job.heartbeats.values() if each.loop), "")
    return Setup.of(first.start) if first else Setup(other_loop=loop)


def read(job: Job, rank: int) -> History:
    part = _failed_attempt(
        job, rank, range(job.heartbeats[rank].step - _MOST_STEPS, ALL_STEPS.stop)
    )
    known = setup(job)
    if part is None:
        return History(known)
    if not part.steps:
        return History(known, part.start)
    # The first step's counts are read before the optimizer has made its state.
    steps = np.array(part.steps)[1:]
    counts = dict(zip(record.COUNTS, part.take_rows()[1:, 3 * len(PHASES) :].T, strict=False))
    lacks_host = len(steps) and not counts["host_bytes"].any()
    return History(
        known,
        part.start,
        part.last_step,
        growth.on_gpu(steps, counts, part.start.gpu_bytes or 0, _FEWEST_STEPS),
        growth.on_host(steps, counts),
        4096 * int(np.median(counts["minor_faults"])) if lacks_host else 0,
        part.last_count("host_bytes") + part.last_count("workers_bytes"),
    )
