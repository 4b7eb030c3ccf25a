"""Decides a job's state from its heartbeats: running, stalled, hung, finished or stopped.

People cancel a job that is called hung, so a stall counts as a hang only on evidence. docs/hangs.md
gives the rules.
"""

import math
import time
from typing import NamedTuple

from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats import frames, nan
from megatron.hotpath.formats.phases import OCCASIONAL
from megatron.hotpath.formats.pulse import (
    HEARTBEAT_SECONDS,
    PATIENT_SECONDS,
    SHUTDOWN,
    START_UP,
    STEPS_THAT_SHOW_THE_GAPS,
    Heartbeat,
)
from megatron.hotpath.liveness import nan_account
from megatron.hotpath.liveness.blame import Blame
from megatron.hotpath.liveness.culprits import (
    Culprit,
    JobStatus,
    State,
    blame_for_a_stall,
    describe_culprits,
    in_phase,
    last_stack,
)
from megatron.hotpath.liveness.pulses import Job

_EXPORTING = ("/torch/profiler/", "/torch/autograd/profiler")
_FIRST_ROLLOUT_SECONDS = 3600  # the patience with a loop on Core that has yet to show its gaps
_QUIET_SECONDS = 60  # inside `train_step`, this long with no sign of work is a hang
_LAUNCHER_SECONDS = 120  # the longest from a rank's error to the signal that ends the others
_OUTSIDE_STEPS = (START_UP, SHUTDOWN, *OCCASIONAL)


def of(job: Job) -> JobStatus:
    """Return the job's status."""
    heartbeats, step, now = job.heartbeats.values(), job.step, time.time()
    alive = {rank: job.heartbeats[rank] for rank in job.alive}
    frozen = {rank: job.stack_dumps[rank] for rank in job.frozen}
    if any(each.ending == "exception" for each in heartbeats) or not (alive or frozen):
        return _status_after_the_end(job)

    idle = (
        min(each.idle_seconds for each in alive.values())
        if alive
        else _idle_seconds_when_all_are_silent(job, now)
    )
    limit = max(each.limit_seconds for each in heartbeats)
    state: State = "running" if any(each.steps_done for each in heartbeats) else "starting"
    if idle < limit:
        return JobStatus(state, step, _describe_progress(job, idle), idle_seconds=idle)

    silent = job.heartbeats.keys() - alive.keys() - _exited_normally(job, alive)
    found = blame_for_a_stall(job, alive, silent)
    stacks = "".join(frame for dump in frozen.values() for s in dump.stacks for frame in s)
    is_between_steps, is_early = _is_between_steps(job, alive), _has_yet_to_show_its_gaps(job)
    patience = max(
        limit, _FIRST_ROLLOUT_SECONDS if is_between_steps and is_early else PATIENT_SECONDS
    )
    # Exporting a profiler trace holds the GIL for long, even in an ordinary step.
    exporting = idle < patience and any(part in stacks for part in _EXPORTING)
    stalled = list(alive.values() or heartbeats)
    hung = "" if exporting else _why_hung(job, alive, found, idle)
    # In a first rollout, one rank may generate while the others wait for it.
    may_be_normal = exporting or is_between_steps or (is_early and not silent)
    if hung or idle >= patience or (not may_be_normal and _is_a_stall(job, alive, silent, found)):
        sentences = [f"No progress for {idle:,.0f} s.", found.evidence, hung or "It may yet go on."]
        sentences.append(_which_model(job))
        state = "hung" if hung else "stalled"
        return JobStatus(
            state, step, " ".join(filter(None, sentences)), describe_culprits(job, found), idle
        )

    least_idle = min(stalled, key=lambda each: (each.waiting, each.quiet_seconds)).rank
    (busy,) = describe_culprits(job, Blame({min(frozen, default=least_idle)}, ""))
    text = (
        f"No progress for {idle:,.0f} s, which can be normal here: rank {busy.rank} is "
        f"{in_phase(busy.phase)}, at {frames.short(busy.line or 'an unknown line')}. "
        f"It will count as a stall after {patience:,.0f} s."
    )
    return JobStatus(state, step, text, idle_seconds=idle)


def _has_yet_to_show_its_gaps(job: Job) -> bool:
    """Return whether a loop on Core is outside its steps, with no usual time for that yet."""
    return all(
        each.outside
        and each.steps_done < STEPS_THAT_SHOW_THE_GAPS
        and not (each.limit_given or each.failure)
        for each in job.heartbeats.values()
        if not each.ending
    )


def _is_between_steps(job: Job, alive: dict[int, Heartbeat]) -> bool:
    """Return whether a loop on Core is outside its steps, with no rank that waits for another.

    A rollout looks like that however long it takes, and no collective's timeout will end it.
    """
    dead = job.heartbeats.keys() - alive.keys() - job.frozen - _exited_normally(job, alive)
    ranks = [*alive.values(), *(job.heartbeats[rank] for rank in job.frozen)]
    # A rank that generates on its own GPU is often seen waiting for that, but never for long.
    return not dead and all(
        each.outside
        and not each.failure
        and not (each.waiting and each.quiet_seconds >= 2 * HEARTBEAT_SECONDS)
        for each in ranks
    )


def _which_model(job: Job) -> str:
    name = job.heartbeats[max(job.heartbeats)].model  # only the last stage can tell a critic
    return f"The latest step trains `{name}`." if name else ""


def _is_a_stall(job: Job, alive: dict[int, Heartbeat], silent: set[int], found: Blame) -> bool:
    """Return whether a job that has passed its limit without progress counts as stalled."""
    stalled = list(alive.values() or job.heartbeats.values())
    if all(each.ordinary for each in stalled) or silent - job.frozen:
        return True
    # Compiled code that builds a dataset holds the GIL for minutes.
    enough = max(1, stalled[0].limit_seconds - HEARTBEAT_SECONDS)
    if job.frozen or any(each.quiet_seconds < enough for each in stalled):
        return False
    if stalled[0].limit_given:
        return True
    first_steps = any(p.phase not in (START_UP, SHUTDOWN) and not p.step_seconds for p in stalled)
    return found.certain and all(each.joined for each in stalled) and not first_steps


def _idle_seconds_when_all_are_silent(job: Job, now: float) -> float:
    """Return the time since the last progress, for a job in which no rank writes heartbeats.

    A sentinel's count is preferred, since it does not need the nodes' clocks to agree.
    """
    reports = (job.stack_dumps[rank].report for rank in job.frozen)
    by_clock = min(now - each.time + each.idle_seconds for each in job.heartbeats.values())
    return min((report.silent_seconds for report in reports if report), default=max(0.0, by_clock))


def _exited_normally(job: Job, alive: dict[int, Heartbeat]) -> set[int]:
    """Return the ranks that have exited, unless a live rank may still be waiting for them."""
    if any(each.waiting or not (each.phase == SHUTDOWN or each.outside) for each in alive.values()):
        return set()
    return {rank for rank, each in job.heartbeats.items() if each.ending}


def _describe_progress(job: Job, idle: float) -> str:
    heartbeats = job.heartbeats.values()
    usual = job.step_seconds
    text = f"The last progress was {idle:,.0f} s ago"
    text += f", and a step usually takes {1000 * usual:,.0f} ms." if usual else "."
    if model := _which_model(job):
        text += f" {model}"
    if job.missing and not any(each.joined for each in heartbeats):
        text += f" Not yet started: {name_numbers('rank', job.missing)}."
    if silent := [r for r in job.heartbeats.keys() - job.alive if not job.heartbeats[r].ending]:
        text += f" No recent heartbeat from {name_numbers('rank', silent)}."
    return text


class _Work(NamedTuple):
    """The signs of work that a rank has shown."""

    quiet_seconds: float  # since the rank last computed, moved bytes or waited for a file
    awaits_file: bool
    in_a_step: bool
    stopped: bool = False


def _work_of(job: Job, rank: int, alive: dict[int, Heartbeat]) -> _Work | None:
    """Return a rank's signs of work, from its heartbeat or else from its sentinel.

    Return None if both are silent: then the disk, and not the rank, may be what is stuck.
    """
    if heartbeat := alive.get(rank):
        in_a_step = heartbeat.phase not in _OUTSIDE_STEPS and not heartbeat.between_steps
        return _Work(heartbeat.quiet_seconds, heartbeat.awaits_file, in_a_step)
    if (dump := job.stack_dumps.get(rank)) is None or dump.report is None:
        return None
    in_a_step = any(frame.endswith(" in train_step") for frame in last_stack(job, rank))
    state = dump.report.state
    return _Work(dump.report.quiet_seconds, state == "file", in_a_step, state == "stopped")


def _may_be_at_work(heartbeat: Heartbeat) -> bool:
    """Return False for a rank that waits for other ranks or for its GPU: it only spins."""
    return not heartbeat.waiting and not (heartbeat.stall and heartbeat.stall.stream)


def _why_hung(job: Job, alive: dict[int, Heartbeat], found: Blame, idle: float) -> str:
    """Return the evidence that a stalled job is hung as a sentence, or "" if there is none.

    `alive` has the heartbeats of the ranks that were still writing during the stall.
    """
    if found.deadlock:
        return "No rank can go on."
    heartbeats = job.heartbeats.values()
    limit = max(each.limit_seconds for each in heartbeats)
    timeout = max(each.hang_seconds for each in heartbeats)
    suspects = {
        *(found.ranks or job.heartbeats),
        *filter(lambda r: _may_be_at_work(alive[r]), alive),
    }
    seen = [_work_of(job, rank, alive) for rank in suspects]
    known = [work for work in seen if work]

    if _is_between_steps(job, alive):
        is_over = idle >= max(timeout, PATIENT_SECONDS) and any(h.limit_given for h in heartbeats)
        return "That is past --hotpath-hang-seconds." if is_over else ""
    if any(each.limit_given for each in heartbeats):
        quiet = min((work.quiet_seconds for work in known), default=math.inf)
        ordinary = all(each.ordinary for each in alive.values() or heartbeats)
        no_work = (
            ordinary or quiet >= max(1, timeout - HEARTBEAT_SECONDS) or idle >= PATIENT_SECONDS
        )
        return "That is past --hotpath-hang-seconds." if idle >= timeout and no_work else ""
    if idle >= timeout and all(work.quiet_seconds >= limit or work.awaits_file for work in known):
        return "That is past Megatron's distributed timeout."
    # A job whose processes are all stopped was paused on purpose.
    paused = not alive and all(work.stopped for work in known)
    enough = max(_QUIET_SECONDS, limit)
    if not paused and all(
        work and work.in_a_step and work.quiet_seconds >= enough for work in seen
    ):
        return f"There has been no sign of work for {enough:,.0f} s."
    return ""


def _status_after_the_end(job: Job) -> JobStatus:
    """Return how the job ended, and which rank failed first."""
    heartbeats = job.heartbeats.values()
    # In a loop on Core, some ranks may only generate or score.
    trainers = [
        each
        for each in heartbeats
        if each.step or not each.loop or each.ending != "exit" or each.exit_code
    ]
    if trainers and all(each.ending == "finished" for each in trainers):
        return JobStatus("finished", job.step, "")
    if job.nan:  # the errors that followed, such as that of a save with no --save, would mislead
        account, step = nan_account.of(job.nan), job.nan.step
        if account.rank is None:
            return JobStatus("stopped", job.step, "")
        host = heartbeat.hostname if (heartbeat := job.heartbeats.get(account.rank)) else None
        culprit = Culprit(account.rank, host, step, account.phase, note=account.evidence)
        return JobStatus("stopped", job.step, "", [culprit])
    primary = {p.rank: p.failure for p in heartbeats if p.failure and not p.failure.secondary}
    if primary:  # the nodes' clocks may differ, so time only breaks a tie between steps
        first = min(primary, key=lambda rank: (primary[rank].step, primary[rank].time))
        return _failed_first(job, {first})
    return (
        _stopped_after_a_stall(job) or _ended_by_ray(job) or _stopped_without_a_primary_error(job)
    )


def _ended_by_ray(job: Job) -> JobStatus | None:
    """Return the status of Ray's workers if they ended with no sign of a fault, or else None."""
    crashed = any(dump.cause == "crash" for dump in job.stack_dumps.values())
    if crashed or any(job.died.values()):
        return None
    if not all(each.in_ray and each.loop and not each.failure for each in job.heartbeats.values()):
        return None
    evidence = (
        "Its workers ended with no error. Ray ends them like that when the driver has finished, "
        "failed or been stopped, and the driver's log says which."
    )
    return JobStatus("stopped", job.step, evidence, ended_by_ray=True)


def _failed_first(job: Job, ranks: set[int], more: str = "") -> JobStatus:
    others = {rank for rank, each in job.heartbeats.items() if each.failure} - ranks
    evidence = f"There were errors on {name_numbers('rank', others)} too." if others else ""
    return JobStatus(
        "stopped", job.step, f"{more} {evidence}".strip(), describe_culprits(job, Blame(ranks, ""))
    )


def _stopped_after_a_stall(job: Job) -> JobStatus | None:
    """Return the status of a job that a timeout or the user ended during a stall, or else None.

    The last heartbeats still describe that stall.
    """
    longest = max(job.heartbeats.values(), key=lambda each: each.idle_seconds)
    if not longest.stall or longest.idle_seconds < longest.limit_seconds:
        return None
    stalled = {
        rank: each for rank, each in job.heartbeats.items() if each.stall and each.stall.threads
    }
    if not all(p.ordinary or p.quiet_seconds >= p.limit_seconds / 2 for p in stalled.values()):
        return None
    silent = job.heartbeats.keys() - stalled.keys()
    found = blame_for_a_stall(job, stalled, silent)
    if not longest.ordinary and (silent or not found.certain):  # the job may have been working
        return None
    evidence = f"It had made no progress for {longest.idle_seconds:,.0f} s. {found.evidence}"
    hung = bool(_why_hung(job, stalled, found, longest.idle_seconds))
    return JobStatus(
        "stopped",
        job.step,
        evidence.strip(),
        describe_culprits(job, found),
        had_hung=hung,
        had_stalled=True,
    )


def _left_early(job: Job) -> set[int]:
    """Return the ranks that exited with no error, while others were still at work."""
    heartbeats = job.heartbeats.values()
    if any(each.exit_code in nan.EXIT_CODES or each.skips_training for each in heartbeats):
        return set()
    left = {each.rank for each in heartbeats if each.ending == "exit"}
    # Ranks that end as planned leave one by one, and a signal may then catch the slowest.
    if any(each.failure and each.failure.phase != SHUTDOWN for each in heartbeats):
        left |= {each.rank for each in heartbeats if each.ending == "finished"}
    elif not job.signalled:
        return set()
    return left


def _stopped_without_a_primary_error(job: Job) -> JobStatus:
    """Return the status of a job whose ranks raised nothing, or only secondary errors.

    A secondary error is one that another rank's failure would explain, such as a lost connection.
    """
    heartbeats = job.heartbeats
    causes = {rank: dump.cause for rank, dump in job.stack_dumps.items()}
    signalled = job.signalled
    failures = {rank: each.failure for rank, each in heartbeats.items() if each.failure}
    vanished = {rank for rank, each in heartbeats.items() if not each.ending}
    vanished -= {*failures, *signalled, *job.alive}
    crashed = {rank for rank in vanished if causes.get(rank) == "crash"}

    # A collective of the wrong size crashes the receiver, not the sender. So blame the rank whose
    # calls differ from its earlier steps.
    calls = {rank: p.stall.calls for rank, p in heartbeats.items() if p.stall and p.stall.calls}
    unusual = {rank for rank in failures if rank in calls and calls[rank].unusual}
    if len(unusual) == 1:
        return _failed_first(job, unusual, f"Before that, {calls[min(unusual)].unusual}.")
    if first := crashed or (vanished if len(vanished) < len(heartbeats) else set()):
        return _failed_first(job, first)
    if left := _left_early(job):
        return _failed_first(job, left)
    if failures:
        earliest = min(failures, key=lambda rank: failures[rank].time)
        # A launcher signals the other ranks just after one has failed. A file that is much newer
        # than that has been copied, and its time tells nothing.
        delay = min(signalled.values(), default=0) - failures[earliest].time
        if not signalled or 0 < delay < _LAUNCHER_SECONDS:
            return _failed_first(job, {earliest})
        if len(signalled) == 1:
            return _failed_first(job, set(signalled))

    if signalled:
        evidence = f"A signal ended {name_numbers('rank', signalled)}."
    elif vanished:
        ago = max(0, time.time() - max(each.time for each in heartbeats.values()))
        evidence = (
            f"Every rank went silent about {ago:,.0f} s ago, with no error. Cannot tell why: the "
            "job was killed or paused, or can no longer write here."
        )
    elif codes := [each.exit_code for each in heartbeats.values() if each.exit_code]:
        who = "It" if any(each.loop for each in heartbeats.values()) else "Megatron"
        evidence = f"{who} left with exit code {codes[0]}. Its log says why."
    else:
        evidence = "It exited outside the training loop, with no exception."
    return JobStatus("stopped", job.step, evidence)
