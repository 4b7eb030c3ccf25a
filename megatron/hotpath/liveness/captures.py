"""Asks a running job for a capture, and collects its ranks' answers."""

import contextlib
import math
import os
import re
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from megatron.hotpath.base.errors import HotpathError, UsageError
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats import pulse, request
from megatron.hotpath.formats.request import LEAD_SECONDS, POLL_SECONDS, Answer, Kind, Request
from megatron.hotpath.liveness import pulses, verdict
from megatron.hotpath.liveness.culprits import JobStatus, Location, StackGroup, group_by_stack
from megatron.hotpath.liveness.pulses import Job

_CHECK_SECONDS = 10


@dataclass(frozen=True)
class CaptureResult:
    """Everything that `hotpath capture` found."""

    kind: Kind
    job_directory: Path
    directory: Path  # holds the answers, and a profile's traces
    steps: range | None  # None for stacks, which are taken at once
    answers: dict[int, Answer]  # from the ranks that took the capture
    refusals: dict[str, list[int]]  # for each reason, the ranks that gave it
    unanswered: set[int]
    stack_groups: list[StackGroup]
    audit_groups: list[list[int]]  # ranks with the same call sites; the smallest group is first


def ask(job: Job, kind: Kind, steps: int, ranks: Sequence[int]) -> Request:
    """Write a request for the job's ranks to find, and return it. No `ranks` means all ranks."""
    if beyond := [rank for rank in ranks if rank >= job.world_size]:
        raise UsageError(
            f"this job has {job.world_size} ranks, and no {name_numbers('rank', beyond)}"
        )
    folder = job.directory / pulse.FOLDER
    if pulse.file_of(folder, min(job.heartbeats), "pulse").stat().st_uid != os.geteuid():
        raise UsageError("this job belongs to another user, and takes requests only from that user")
    now = _require_a_job_that_can_answer(job, kind)
    usual = min((p.step_seconds for p in job.heartbeats.values() if p.step_seconds), default=None)
    if kind != "stacks" and usual is None:
        raise HotpathError("the job has not finished two steps yet; ask again when it has")
    usual = max(usual or 0, *(p.period_seconds for p in job.heartbeats.values()))
    first = (now.step or 0) + 2 + math.ceil(LEAD_SECONDS / (usual or math.inf))
    asked = Request(
        number=time.time_ns() // 10**6, kind=kind, first_step=first, steps=steps, ranks=list(ranks)
    )
    # Make the folder before polling it: NFS remembers for up to a minute that a name did not exist.
    request.results_of(job.directory, asked).mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, delete_on_close=False) as draft:
        draft.write(msgspec.json.encode(asked))
        draft.close()
        os.replace(draft.name, folder / request.FILE_NAME)
    return asked


def _require_a_job_that_can_answer(job: Job, kind: Kind) -> JobStatus:
    now = verdict.of(job)
    if not job.alive:
        raise HotpathError(
            f"timed out: no rank is alive to answer. {now.headline} {now.evidence}".strip()
        )
    if now.state == "hung" and kind != "stacks":
        raise HotpathError(f"no step will come; ask for stacks instead. {now.headline}")
    return now


def collect(
    job: Job, asked: Request, timeout: float | None, report_progress: Callable[[str], None]
) -> CaptureResult:
    """Wait until every live rank has answered, the time has run out or the job has stopped."""
    wanted = set(asked.ranks or job.heartbeats) & job.alive
    usual = job.step_seconds
    steps_ahead = asked.first_step + asked.steps - max(p.step for p in job.heartbeats.values())
    # Captured steps are slower than usual, and a trace takes long to write.
    enough = 4 * POLL_SECONDS if asked.kind == "stacks" else 300 + 5 * usual * steps_ahead
    if asked.kind != "stacks" and any(each.loop for each in job.heartbeats.values()):
        enough = math.inf  # any number of rollouts may come first
    deadline, checked = time.monotonic() + (timeout or enough), time.monotonic()
    results = request.results_of(job.directory, asked)
    answers: dict[int, Answer] = {}
    while wanted - answers.keys() and time.monotonic() < deadline:
        time.sleep(0.5)
        _read_new_answers(results, wanted - answers.keys(), answers)
        if time.monotonic() - checked > _CHECK_SECONDS and wanted - answers.keys():
            try:
                now = _require_a_job_that_can_answer(pulses.read(job.directory), asked.kind)
            except HotpathError:
                _read_new_answers(results, wanted - answers.keys(), answers)
                if not answers:
                    raise
                break
            checked = time.monotonic()
            report_progress(
                f"in step {now.step or 0}; {len(answers)} of {len(wanted)} ranks have answered"
            )
    if not answers:
        raise HotpathError(
            "timed out: no rank has answered. If the job ignored the request, its log says why"
        )
    return result_of(job, asked, answers)


def result_of(job: Job, asked: Request, answers: Mapping[int, Answer]) -> CaptureResult:
    """Sort the answers into results and refusals, and group the ranks whose results are alike."""
    taken: dict[int, Answer] = {}
    refusals: dict[str, list[int]] = {}
    for rank, answer in sorted(answers.items()):
        if answer.refusal:
            refusals.setdefault(answer.refusal, []).append(rank)
        else:
            taken[rank] = answer
    locations = {rank: Location(each.phase, tuple(each.stack)) for rank, each in taken.items()}
    return CaptureResult(
        kind=asked.kind,
        job_directory=job.directory,
        directory=request.results_of(job.directory, asked),
        steps=None
        if asked.kind == "stacks"
        else range(asked.first_step, asked.first_step + asked.steps),
        answers=taken,
        refusals=refusals,
        unanswered=set(asked.ranks or job.heartbeats) - answers.keys(),
        stack_groups=group_by_stack(locations) if asked.kind == "stacks" else [],
        audit_groups=_group_by_audit(taken) if asked.kind == "audit" else [],
    )


def _group_by_audit(answers: Mapping[int, Answer]) -> list[list[int]]:
    groups: dict[object, list[int]] = {}
    for rank, answer in answers.items():
        # A job on hotpath 0.1 sends no digest, so its lines are compared without their figures.
        key = answer.audit_digest or frozenset(re.sub(r"[\d.]+", "", s) for s in answer.audit)
        groups.setdefault(key, []).append(rank)
    return sorted(groups.values(), key=len)


def _read_new_answers(results: Path, ranks: set[int], answers: dict[int, Answer]) -> None:
    there = set(results.glob("*.answer"))
    for rank in ranks:
        if (path := request.answer_file(results, rank)) in there:
            with contextlib.suppress(OSError, ValueError):  # the rank is still writing it
                answers[rank] = msgspec.json.decode(path.read_bytes(), type=Answer)
