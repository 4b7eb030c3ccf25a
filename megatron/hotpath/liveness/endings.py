"""How an attempt ended, and which rank failed first."""

import time

from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.liveness.blame import Blame
from megatron.hotpath.liveness.culprits import Verdict, blame_for_a_stall, described
from megatron.hotpath.liveness.pulses import Job


def of(job: Job) -> Verdict:
    pulses = job.pulses.values()
    if all(each.ending == "finished" for each in pulses):
        return Verdict("finished", job.step, "")
    own_fault = {p.rank: p.failure for p in pulses if p.failure and not p.failure.secondary}
    if own_fault:  # clocks may differ, so they only break a tie
        first = min(own_fault, key=lambda rank: (own_fault[rank].step, own_fault[rank].time))
        return _failed_first(job, {first})
    return _after_a_hang(job) or _without_an_error_of_its_own(job)


def _failed_first(job: Job, ranks: set[int], more: str = "") -> Verdict:
    others = {rank for rank, each in job.pulses.items() if each.failure} - ranks
    evidence = f"There were errors on {name_numbers('rank', others)} too." if others else ""
    return Verdict(
        "stopped", job.step, f"{more} {evidence}".strip(), described(job, Blame(ranks, ""))
    )


def _after_a_hang(job: Job) -> Verdict | None:
    """The last pulses keep the stall that a timeout, or the user, put an end to."""
    longest = max(job.pulses.values(), key=lambda each: each.idle_seconds)
    if not longest.stall or longest.idle_seconds < longest.limit_seconds:
        return None
    stalled = {rank: each for rank, each in job.pulses.items() if each.stall and each.stall.threads}
    if not all(p.ordinary or p.quiet_seconds >= p.limit_seconds / 2 for p in stalled.values()):
        return None
    absent = job.pulses.keys() - stalled.keys()
    found = blame_for_a_stall(job, stalled, absent)
    if not longest.ordinary and (absent or not found.certain):  # it may have been at work
        return None
    evidence = f"It had made no progress for {longest.idle_seconds:,.0f} s. {found.evidence}"
    return Verdict("stopped", job.step, evidence.strip(), described(job, found), had_hung=True)


def _without_an_error_of_its_own(job: Job) -> Verdict:
    pulses = job.pulses
    causes = {rank: words.cause for rank, words in job.last_words.items()}
    causes |= {rank: "signal" for rank, each in pulses.items() if each.ending == "signal"}
    signalled = {rank for rank, cause in causes.items() if cause == "signal"}
    failures = {rank: each.failure for rank, each in pulses.items() if each.failure}
    vanished = {rank for rank, each in pulses.items() if not each.ending}
    vanished -= {*failures, *signalled, *job.heard}
    crashed = {rank for rank in vanished if causes.get(rank) == "crash"}

    # A collective of the wrong size ends the rank that receives it, and that may be the innocent.
    calls = {rank: p.stall.calls for rank, p in pulses.items() if p.stall and p.stall.calls}
    unusual = {rank for rank in failures if rank in calls and calls[rank].unusual}
    if len(unusual) == 1:
        return _failed_first(job, unusual, f"Before that, {calls[min(unusual)].unusual}.")
    if first := crashed or (vanished if len(vanished) < len(pulses) else set()):
        return _failed_first(job, first)
    if failures and not signalled:
        return _failed_first(job, {min(failures, key=lambda rank: failures[rank].time)})

    if signalled:
        evidence = f"A signal ended {name_numbers('rank', signalled)}."
    elif vanished:
        ago = max(0, time.time() - max(each.time for each in pulses.values()))
        evidence = (
            f"Every rank went silent about {ago:,.0f} s ago, with no error. Cannot tell why: the "
            "job was killed or paused, or can no longer write here."
        )
    elif codes := [each.exit_code for each in pulses.values() if each.exit_code]:
        evidence = f"Megatron left with exit code {codes[0]}. Its log says why."
    else:
        evidence = "It exited outside the training loop, with no exception."
    return Verdict("stopped", job.step, evidence)
