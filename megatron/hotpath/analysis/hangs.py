"""The verdict on flight-recorder dumps, and a verdict as a finding."""

import shlex
from pathlib import Path

from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.analysis.sources.flight_recorder import Dumps
from megatron.hotpath.formats import frames
from megatron.hotpath.liveness.blame import Standing, blame
from megatron.hotpath.liveness.culprits import Culprit, Verdict


def from_dumps(dumps: Dumps) -> Verdict:
    if not any(own.pending for own in dumps.calls.values()):
        evidence = "No collective was unfinished when these were written, so they show no hang."
        return Verdict("stopped", None, evidence)
    found = blame({rank: Standing(own) for rank, own in dumps.calls.items()}, set(), dumps.missing)
    culprits = []
    for rank in sorted(found.ranks):
        pending = dumps.calls[rank].pending
        stack = found.stacks.get(rank) or (pending[-1].stack if pending else [])
        line, phase = frames.own_line(stack) or None, frames.phase_of(stack)
        culprits.append(Culprit(rank, None, None, phase, found.collectives.get(rank), line, stack))
    return Verdict("hung", None, found.evidence, culprits)


def as_finding(verdict: Verdict, directory: Path) -> Finding | None:
    if verdict.state != "hung" and not verdict.had_hung:
        return None
    return Finding(
        "hang",
        [culprit.rank for culprit in verdict.culprits],
        None,
        f"{verdict.headline} {verdict.evidence}",
        f"`hotpath status {shlex.quote(str(directory))}` has every rank's stack.",
    )
