"""Asks a running job for a capture, and waits for its ranks' answers."""

import contextlib
import math
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from megatron.hotpath.base.errors import HotpathError, UsageError
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats import pulse, request
from megatron.hotpath.formats.request import POLL_SECONDS, Answer, Kind, Request
from megatron.hotpath.liveness import pulses, verdict
from megatron.hotpath.liveness.culprits import Verdict
from megatron.hotpath.liveness.pulses import Job

# A pulse may be a beat old, and a rank looks for requests only now and then.
_LEAD_SECONDS = 1.5 * (POLL_SECONDS + 2 * pulse.BEAT_SECONDS)
_CHECK_SECONDS = 10


def ask(job: Job, kind: Kind, steps: int, ranks: Sequence[int]) -> Request:
    if beyond := [rank for rank in ranks if rank >= job.world_size]:
        raise UsageError(
            f"this job has {job.world_size} ranks, and no {name_numbers('rank', beyond)}"
        )
    folder = job.directory / pulse.FOLDER
    if pulse.file_of(folder, min(job.pulses), "pulse").stat().st_uid != os.geteuid():
        raise UsageError("a job obeys only its own user, and this one is another's")
    now = _require_life(job, kind)
    usual = min((p.step_seconds for p in job.pulses.values() if p.step_seconds), default=None)
    if kind != "stacks" and usual is None:
        raise HotpathError("the job has not finished two steps yet; ask again when it has")
    first = (now.step or 0) + 2 + math.ceil(_LEAD_SECONDS / (usual or math.inf))
    asked = Request(
        number=time.time_ns() // 10**6, kind=kind, first_step=first, steps=steps, ranks=list(ranks)
    )
    with tempfile.NamedTemporaryFile(dir=folder, delete_on_close=False) as draft:
        draft.write(msgspec.json.encode(asked))
        draft.close()
        os.replace(draft.name, folder / request.FILE_NAME)
    return asked


def _require_life(job: Job, kind: Kind) -> Verdict:
    now = verdict.of(job)
    if not job.heard:
        raise HotpathError(
            f"timed out: no rank is alive to answer. {now.headline} {now.evidence}".strip()
        )
    if now.state == "hung" and kind != "stacks":
        raise HotpathError(f"no step will come; ask for stacks instead. {now.headline}")
    return now


def collect(
    job: Job, asked: Request, timeout: float | None, tell: Callable[[str], None]
) -> dict[int, Answer]:
    """The answers that came before the time ran out, or the job stopped."""
    wanted = set(asked.ranks or job.pulses) & job.heard
    usual = max(each.step_seconds or 0 for each in job.pulses.values())
    steps_ahead = asked.first_step + asked.steps - max(p.step for p in job.pulses.values())
    # Watched steps are slower, and a trace takes long to write.
    enough = 4 * POLL_SECONDS if asked.kind == "stacks" else 300 + 5 * usual * steps_ahead
    deadline, checked = time.monotonic() + (timeout or enough), time.monotonic()
    results = request.results_of(job.directory, asked)
    answers: dict[int, Answer] = {}
    while wanted - answers.keys() and time.monotonic() < deadline:
        time.sleep(0.5)
        _read_new(results, wanted - answers.keys(), answers)
        if time.monotonic() - checked > _CHECK_SECONDS and wanted - answers.keys():
            try:
                now = _require_life(pulses.read(job.directory), asked.kind)
            except HotpathError:
                _read_new(results, wanted - answers.keys(), answers)
                if not answers:
                    raise
                break
            checked = time.monotonic()
            tell(f"in step {now.step or 0}; {len(answers)} of {len(wanted)} ranks have answered")
    if not answers:
        raise HotpathError("timed out: no rank has answered. The job's log says if it ignored us")
    return answers


def _read_new(results: Path, ranks: set[int], answers: dict[int, Answer]) -> None:
    there = set(results.glob("*.answer"))
    for rank in ranks:
        if (path := request.answer_file(results, rank)) in there:
            with contextlib.suppress(OSError, ValueError):  # it is still being written
                answers[rank] = msgspec.json.decode(path.read_bytes(), type=Answer)
