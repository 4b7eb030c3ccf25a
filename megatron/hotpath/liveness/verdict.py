"""A job's state. docs/hangs.md gives the rules for what counts as a hang."""

import time

from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats import frames
from megatron.hotpath.formats.pulse import BEAT_SECONDS, SHUTDOWN, START_UP, Pulse
from megatron.hotpath.liveness import endings
from megatron.hotpath.liveness.blame import Blame
from megatron.hotpath.liveness.culprits import State, Verdict, blame_for_a_stall, described
from megatron.hotpath.liveness.pulses import Job

# Outside ordinary steps nothing says how long is too long. Half of Megatron's own timeout.
PATIENT_SECONDS = 300
_FROZEN_SECONDS = 120
_EXPORTING = ("/torch/profiler/", "/torch/autograd/profiler")


def of(job: Job) -> Verdict:
    pulses, step, now = job.pulses.values(), job.step, time.time()
    alive = {rank: job.pulses[rank] for rank in job.heard}
    frozen = {rank: words for rank, words in job.last_words.items() if words.cause == "frozen"}
    # faulthandler writes again and again for as long as the GIL is held.
    frozen_still = any(now - words.written < _FROZEN_SECONDS for words in frozen.values())
    if any(each.ending == "exception" for each in pulses) or not (alive or frozen_still):
        return endings.of(job)

    idle = min(each.idle_seconds for each in alive.values()) if alive else _silence(job, now)
    limit = max(each.limit_seconds for each in pulses)
    state: State = "running" if any(each.steps_done for each in pulses) else "starting"
    if idle < limit:
        return Verdict(state, step, _how_it_goes(job, idle), idle_seconds=idle)

    absent = job.pulses.keys() - alive.keys() - _left_in_good_order(job, alive)
    found = blame_for_a_stall(job, alive, absent)
    stacks = "".join(frame for words in frozen.values() for s in words.stacks for frame in s)
    exporting = any(part in stacks for part in _EXPORTING)  # a trace, which holds the GIL
    patience = max(limit, PATIENT_SECONDS)
    stalled = list(alive.values() or pulses)
    if idle >= patience or (not exporting and _is_a_hang(stalled, absent, set(frozen), found)):
        evidence = f"No progress for {idle:,.0f} s. {found.evidence}".strip()
        return Verdict("hung", step, evidence, described(job, found), idle)

    least_idle = min(stalled, key=lambda each: (each.waiting, each.quiet_seconds)).rank
    (busy,) = described(job, Blame({min(frozen, default=least_idle)}, ""))
    evidence = (
        f"No progress for {idle:,.0f} s, which can be normal here: rank {busy.rank} is in "
        f"{busy.phase}, at {frames.short(busy.line or 'an unknown line')}. "
        f"It will count as a hang after {patience:,.0f} s."
    )
    return Verdict(state, step, evidence, idle_seconds=idle)


def _is_a_hang(stalled: list[Pulse], absent: set[int], frozen: set[int], found: Blame) -> bool:
    """For a job that has made no progress for its limit."""
    if all(each.ordinary for each in stalled) or absent - frozen:
        return True
    # Compiled code that builds a dataset holds the GIL for minutes.
    if frozen or any(p.quiet_seconds < max(1, p.limit_seconds - BEAT_SECONDS) for p in stalled):
        return False
    if stalled[0].limit_given:
        return True
    first_steps = any(p.phase not in (START_UP, SHUTDOWN) and not p.step_seconds for p in stalled)
    return found.certain and all(each.joined for each in stalled) and not first_steps


def _silence(job: Job, now: float) -> float:
    return max(0.0, min(now - each.time + each.idle_seconds for each in job.pulses.values()))


def _left_in_good_order(job: Job, alive: dict[int, Pulse]) -> set[int]:
    """Unless a rank still waits for them."""
    if any(each.waiting or each.phase != SHUTDOWN for each in alive.values()):
        return set()
    return {rank for rank, each in job.pulses.items() if each.ending}


def _how_it_goes(job: Job, idle: float) -> str:
    pulses = job.pulses.values()
    usual = max(each.step_seconds or 0 for each in pulses)
    text = f"The last progress was {idle:,.0f} s ago"
    text += f", and a step usually takes {1000 * usual:,.0f} ms." if usual else "."
    if job.missing and not any(each.joined for each in pulses):
        text += f" Not yet started: {name_numbers('rank', job.missing)}."
    if silent := [r for r in job.pulses.keys() - job.heard if not job.pulses[r].ending]:
        text += f" Not heard from lately: {name_numbers('rank', silent)}."
    return text
