"""Reads what the failed rank recorded of its memory, in the attempt that failed."""

import contextlib
from typing import NamedTuple

import numpy as np

from megatron.hotpath.analysis.diagnosis import growth
from megatron.hotpath.analysis.sources.records.rank_file import Wanted, read_rank_file
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.formats import record
from megatron.hotpath.formats.phases import PHASES
from megatron.hotpath.liveness.pulses import Job

_MOST_STEPS = 100_000
_FEWEST_STEPS = 3  # fewer than for a finding, since a fast leak ends a job in a few steps


class History(NamedTuple):
    start: record.Start | None = None  # None if this attempt left no record
    last_step: int | None = None
    gpu: growth.Growth | None = None
    host: growth.HostGrowth | None = None
    # The pages that the rank first touched in a usual step, if the record has no host memory.
    touched_bytes: int = 0
    host_bytes: int = 0  # of the rank and its children, in its last recorded step


def read(job: Job, rank: int) -> History:
    parts = []
    with contextlib.suppress(OSError, UsageError):
        if (path := job.directory / record.file_name(rank)).is_file():
            last = job.heartbeats[rank].step
            parts = read_rank_file(path, Wanted(range(last - _MOST_STEPS, 2**62))).parts
    # Both times are by the rank's own clock.
    if not parts or (part := parts[-1]).start.time < job.heartbeats[rank].started:
        return History()
    if not part.steps:
        return History(part.start)
    # The first step's counts are read before the optimizer has made its state.
    steps = np.array(part.steps)[1:]
    counts = dict(zip(record.COUNTS, part.take_rows()[1:, 3 * len(PHASES) :].T, strict=False))
    lacks_host = len(steps) and not counts["host_bytes"].any()
    return History(
        part.start,
        part.last_step,
        growth.on_gpu(steps, counts, part.start.gpu_bytes or 0, _FEWEST_STEPS),
        growth.on_host(steps, counts),
        4096 * int(np.median(counts["minor_faults"])) if lacks_host else 0,
        part.last_count("host_bytes") + part.last_count("workers_bytes"),
    )
