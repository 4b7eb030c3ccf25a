"""The result of `hotpath status --prometheus`: the status, and the figures of the latest steps."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from megatron.hotpath.analysis.failures.failure import Failure, Kind
from megatron.hotpath.analysis.hangs import StatusResult
from megatron.hotpath.analysis.sources.record_tail import Tail, read_tail
from megatron.hotpath.formats import record
from megatron.hotpath.formats.step_figures import Averager, StepFigures
from megatron.hotpath.liveness.culprits import JobStatus, State
from megatron.hotpath.liveness.pulses import Job

_LATEST_STEPS = 20
_MOST_RANKS = 32  # the number of records that are read


@dataclass(frozen=True)
class JobMetrics:
    """None is unknown. Flight-recorder dumps give only a state, a failure and culprits."""

    directory: Path
    time: float
    status: JobStatus
    failure: Failure | None
    states: dict[str, bool]  # every state, and whether the job is in it
    failure_kinds: dict[str, bool]  # every kind, and whether the job has such a failure
    ranks: int | None = None
    live_ranks: int | None = None
    train_iters: int | None = None
    # The times of the lowest rank that has steps, and the most memory of any rank that was read.
    latest: StepFigures | None = None


def job_metrics(result: StatusResult, job: Job | None) -> JobMetrics:
    kind = result.failure and result.failure.kind
    found = JobMetrics(
        result.directory.resolve(),
        time.time(),
        result.status,
        result.failure,
        {state: state == result.status.state for state in get_args(State.__value__)},
        {each: each == kind for each in get_args(Kind.__value__)},
    )
    if job is None:
        return found
    tails = _tails(job)
    train_iters = tails[0].start.settings.get("train_iters") if tails else None
    return replace(
        found,
        ranks=job.world_size,
        live_ranks=len(job.alive | job.frozen),
        train_iters=train_iters if type(train_iters) is int else None,
        latest=_latest(tails),
    )


def _tails(job: Job) -> list[Tail]:
    """Read the ends of the ranks' records. In a large job, each stage's first rank goes first."""
    ranks = sorted(job.heartbeats)
    firsts = {job.heartbeats[rank].stage: rank for rank in reversed(ranks)}
    chosen = list(dict.fromkeys([*sorted(firsts.values()), *ranks]))[:_MOST_RANKS]
    tails = (
        read_tail(job.directory / record.file_name(r), job.heartbeats[r].started, _LATEST_STEPS)
        for r in sorted(chosen)
    )
    return list(filter(None, tails))


def _latest(tails: list[Tail]) -> StepFigures | None:
    by_rank = []
    for start, steps in tails:
        averager = Averager(start)
        for step in steps:
            averager.add(step)
        if figures := averager.take():
            by_rank.append(figures)
    if not by_rank:
        return None
    memory: dict[str, int] = {}
    for kind, size in (pair for each in by_rank for pair in each.memory_bytes.items()):
        memory[kind] = max(size, memory.get(kind, 0))
    return replace(by_rank[0], memory_bytes=memory)
