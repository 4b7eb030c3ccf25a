"""Decides a job's `failure` from its status, its heartbeats and the failed rank's record."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from megatron.hotpath.analysis.failures import errors, gpu_memory, host_memory, nan
from megatron.hotpath.analysis.failures.failure import Failure, Kind
from megatron.hotpath.formats import frames, memory
from megatron.hotpath.formats.pulse import Heartbeat
from megatron.hotpath.liveness.culprits import Culprit, JobStatus
from megatron.hotpath.liveness.pulses import Job

# Takes what the watchdog knows of a failure, and returns it with its cause and advice.
type Explainer = Callable[[Failure, Job], Failure]

_WHO_SIGNALLED = "The scheduler's log says who sent it: a time limit, a pre-emption or a user."

# By the kind of the error that a rank raised.
_EXPLAINERS: dict[str, Explainer] = {
    "gpu_memory": gpu_memory.explain,
    "host_memory": host_memory.explain_error,
    # A worker's death raises at whatever line the rank has reached.
    "killed": lambda failure, job: host_memory.explain_kill(replace(failure, where=None), job),
    "nan": nan.of_a_raised_check,
    "error": errors.explain,
}


def of_job(job: Job, status: JobStatus) -> Failure | None:
    """Return why the job is dead or hung, or None if it has finished well or may yet go on."""
    if job.nan and status.state in ("stopped", "finished", "hung"):
        return nan.of_origin(job.nan)  # whatever came after it
    if status.ended_by_ray or (status.state != "stopped" and not status.is_stuck):
        return None
    if status.state == "stopped" and (failure := nan.of_the_ending(job)):
        return failure
    ranks = [culprit.rank for culprit in status.culprits]
    has_stopped = status.state == "stopped"
    if raised := [job.heartbeats[rank] for rank in ranks if _has_own_error(job, rank)]:
        # In a stall, the script may have caught the error.
        return None if status.state == "stalled" else _of_an_error(job, raised[0])
    # The other ranks may wait for a dead one until they time out, but the job will not go on.
    killed = host_memory.rank_killed_for_memory(job)
    if killed is not None and (has_stopped or killed in job.died):
        return _of_a_kill(job, killed)
    for culprit in status.culprits:
        # A rank that described the stall before it died did not cause it by dying. NCCL's timeout,
        # for one, aborts the process.
        if (heartbeat := job.heartbeats.get(culprit.rank)) is None or (
            heartbeat.stall and status.shows_a_stall
        ):
            continue
        if (dump := job.stack_dumps.get(culprit.rank)) and dump.cause == "crash":
            return _of_a_crash(culprit, dump.text)
        if culprit.rank in job.vanished & job.died.keys():
            return _of_a_kill(job, culprit.rank)
    if status.state == "stalled":
        return None
    if status.shows_a_stall:
        return of_a_hang(status)
    if not ranks:
        return _of_an_ending(job, status)
    first = job.heartbeats[ranks[0]]
    if first.failure:
        return _of_an_error(job, first, status.evidence)
    if first.rank in job.signalled:
        evidence = f"A signal ended it before the other ranks. {status.evidence}".strip()
        return Failure("killed", first.rank, job.step, None, None, evidence, _WHO_SIGNALLED)
    return _of_an_exit(first) if first.ending else _of_a_kill(job, first.rank)


def of_a_hang(status: JobStatus) -> Failure:
    first = status.culprits[0] if status.culprits else None
    evidence = f"{status.evidence} {first.note if first else ''}".strip()
    if first is None:
        advice = "No rank stands out, so look for what all ranks share, such as a filesystem."
        return Failure("hang", None, status.step, None, None, evidence, advice)
    advice = (
        "Start at the line where the rank at fault stopped. If other ranks pass that line with the "
        "same code and similar data, suspect its node."
        if first.line
        else "The rank at fault left no stack, so look at its node and its log."
    )
    step = first.step or status.step
    return Failure("hang", first.rank, step, first.phase, first.line, evidence, advice)


def _has_own_error(job: Job, rank: int) -> bool:
    heartbeat = job.heartbeats.get(rank)
    return bool(heartbeat and heartbeat.failure and not heartbeat.failure.secondary)


def _of_an_error(job: Job, heartbeat: Heartbeat, more: str = "") -> Failure:
    error = heartbeat.failure
    assert error is not None
    kind = error.kind if error.kind in _EXPLAINERS else "error"
    if gpu_memory.is_torchs_message(error.text):  # hotpath 0.1 stored no kind
        kind = "gpu_memory"
    if kind == "error" and heartbeat.host_memory and heartbeat.host_memory.recent_kills:
        more += " Just before, the kernel killed a process of its cgroup for lack of memory."
    failure = Failure(
        cast(Kind, kind),
        heartbeat.rank,
        error.step or None,
        memory.LOADING if heartbeat.loading else error.phase,
        frames.own_line(error.stack) or None,
        f"{'It raised ' if error.stack else ''}{error.text} {more.strip()}".strip(),
    )
    return _EXPLAINERS[kind](failure, job)


def _of_a_crash(first: Culprit, reason: str) -> Failure:
    return Failure(
        "error",
        first.rank,
        first.step,
        first.phase,
        first.line,
        f"Its process crashed in compiled code: {reason}.",
        "Start at the library that this line calls. If the crash stays on one node, suspect that "
        "node.",
    )


def _of_an_exit(heartbeat: Heartbeat) -> Failure:
    code = f" with exit code {heartbeat.exit_code}" if heartbeat.exit_code else ""
    return Failure(
        "error",
        heartbeat.rank,
        heartbeat.step or None,
        None,
        None,
        f"It left{code} while other ranks went on, and raised no error.",
        "Look for a call of `sys.exit` or a `break` that not all ranks reach. The end of this "
        "rank's log may say why.",
    )


def _of_a_kill(job: Job, rank: int) -> Failure:
    """Explain a rank that ended with no word. Its last heartbeat is too old to give a line."""
    heartbeat = job.heartbeats[rank]
    phase = memory.LOADING if heartbeat.loading else job.lasting_phase(rank)
    evidence = "It has gone silent: its process ended with no error, as after SIGKILL."
    if rank not in job.died:
        evidence = "It has gone silent with no error, as after SIGKILL or a failure of its node."
    return host_memory.explain_kill(Failure("killed", rank, job.step, phase, None, evidence), job)


def _of_an_ending(job: Job, status: JobStatus) -> Failure | None:
    """Explain a job that stopped with no rank at fault."""
    heartbeats = job.heartbeats.values()
    failure = Failure("killed", None, status.step, None, None, status.evidence)
    if job.signalled:
        return replace(failure, advice=_WHO_SIGNALLED)
    if not all(each.ending for each in heartbeats):
        if len(heartbeats) == 1:
            return _of_a_kill(job, min(job.heartbeats))
        return replace(failure, advice=host_memory.WHO_KILLED)
    if all((each.skips_training or each.loop) and not each.exit_code for each in heartbeats):
        return None
    return replace(failure, kind="error", advice="The end of the job's log says why it left.")
