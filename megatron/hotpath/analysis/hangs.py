"""Everything that `hotpath status` concludes, from heartbeats or from flight-recorder dumps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from megatron.hotpath.analysis.failures import explain
from megatron.hotpath.analysis.failures.failure import Failure
from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.analysis.sources.flight_recorder import Dumps
from megatron.hotpath.analysis.sources.record_tail import read_tail
from megatron.hotpath.formats import frames, record
from megatron.hotpath.liveness import pulses, verdict
from megatron.hotpath.liveness.blame import RankState, blame
from megatron.hotpath.liveness.culprits import (
    Culprit,
    JobStatus,
    Location,
    StackGroup,
    group_by_stack,
)
from megatron.hotpath.liveness.pulses import Job


class FollowUp(NamedTuple):
    """The command that would tell the user more."""

    action: Literal["capture_stacks", "report", "doctor"]
    rank: int | None = None  # the one rank to capture; None for all ranks


@dataclass(frozen=True)
class StatusResult:
    directory: Path
    status: JobStatus
    warnings: Sequence[str]
    stack_groups: list[StackGroup]  # empty unless the job is stalled, or stopped in a stall
    step_ms: float | None = None
    follow_up: FollowUp | None = None
    findings: Sequence[Finding] | None = None  # in the latest steps; None if they were not analysed
    failure: Failure | None = None


class JobResult(NamedTuple):
    job: Job
    result: StatusResult


def of_directory(directory: Path) -> JobResult:
    """Return the job in a --hotpath-dir. Of several, return the one that most needs attention."""
    found = [JobResult(job, of_job(job)) for job in pulses.read_all(directory)]
    job, result = max(found, key=lambda each: _urgency(each.result))
    others = [
        f"Another job shares this --hotpath-dir, in {other.directory}. {other.status.headline}"
        for _, other in found
        if other is not result
    ]
    return JobResult(job, replace(result, warnings=[*result.warnings, *others]))


def _urgency(result: StatusResult) -> tuple[bool, ...]:
    state, has_trained = result.status.state, result.status.step is not None
    has_failed = bool(result.failure and (has_trained or result.status.culprits))
    return state == "hung", has_failed, state == "stalled", state == "running", has_trained


def _last_recorded_step(job: Job) -> int:
    rank = min(job.heartbeats)
    tail = read_tail(job.directory / record.file_name(rank), job.heartbeats[rank].started, 1)
    return tail.steps[-1].step if tail and tail.steps else 0


def of_job(job: Job) -> StatusResult:
    """Return the status of a job from its watchdog's files."""
    status = verdict.of(job)
    if status.ended_by_ray:  # its last heartbeat may be many steps old
        status.step = max(status.step or 0, _last_recorded_step(job)) or None
    failure = explain.of_job(job, status)
    locations = {rank: Location(h.phase, tuple(h.stack)) for rank, h in job.heartbeats.items()}
    return StatusResult(
        job.directory,
        status,
        job.warnings,
        _stack_groups(status, locations),
        step_ms=1000 * job.step_seconds or None,
        follow_up=_follow_up(job, status, failure),
        failure=failure,
    )


def of_dumps(path: Path, dumps: Dumps) -> StatusResult:
    """Return the status of a job from its flight-recorder dumps, which no other command reads."""
    status = _status_from_dumps(dumps)
    failure = explain.of_a_hang(status) if status.state == "hung" else None
    return StatusResult(path, status, dumps.warnings, _stack_groups(status, {}), failure=failure)


def as_finding(status: JobStatus) -> Finding | None:
    """Return the `hang` finding for `hotpath report`, or None unless the job is or was hung."""
    if status.state != "hung" and not status.had_hung:
        return None
    return Finding(
        "hang",
        [culprit.rank for culprit in status.culprits],
        None,
        f"{status.headline} {status.evidence}",
        explain.of_a_hang(status).advice,
    )


def _status_from_dumps(dumps: Dumps) -> JobStatus:
    if not any(own.pending for own in dumps.calls.values()):
        evidence = "No collective was unfinished when these were written, so they show no hang."
        return JobStatus("stopped", None, evidence)
    found = blame({rank: RankState(own) for rank, own in dumps.calls.items()}, set(), dumps.missing)
    culprits = []
    for rank in sorted(found.ranks):
        pending = dumps.calls[rank].pending
        stack = found.stacks.get(rank) or (pending[-1].stack if pending else [])
        line, phase = frames.own_line(stack) or None, frames.phase_of(stack)
        culprits.append(Culprit(rank, None, None, phase, found.collectives.get(rank), line, stack))
    return JobStatus("hung", None, found.evidence, culprits)


def _stack_groups(status: JobStatus, locations: dict[int, Location]) -> list[StackGroup]:
    if not status.shows_a_stall:
        return []
    # A culprit's stack may come from a stack dump, which is newer than its heartbeat.
    newer = {c.rank: Location(c.phase or "", tuple(c.stack)) for c in status.culprits if c.stack}
    return group_by_stack(locations | newer)


def _follow_up(job: Job, status: JobStatus, failure: Failure | None) -> FollowUp | None:
    """Return the command that works in this state and adds to the status, if there is one."""
    can_answer = bool(job.alive) and status.state not in ("finished", "stopped")
    if can_answer and status.is_stuck:
        live_culprits = (each.rank for each in status.culprits if each.rank in job.alive)
        return FollowUp("capture_stacks", next(live_culprits, None))
    # The first step only warms up, so a report adds nothing until a step time is known.
    is_known = job.step_seconds or status.ended_by_ray
    if is_known and (job.directory / record.file_name(min(job.heartbeats))).is_file():
        return FollowUp("report")
    if can_answer:
        return FollowUp("capture_stacks")
    if failure and failure.memory:  # its advice says what to do, and the machine is not at fault
        return None
    died_at_start = status.state == "stopped" and not job.step_seconds
    return FollowUp("doctor") if died_at_start else None
