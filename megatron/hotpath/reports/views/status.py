"""The document that `hotpath status` shows."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.liveness.culprits import Verdict
from megatron.hotpath.liveness.pulses import Job
from megatron.hotpath.reports import Document, Table
from megatron.hotpath.reports.views import stacks

_MOST_CULPRITS = 4


def describe(
    path: Path,
    verdict: Verdict,
    warnings: Sequence[str],
    job: Job | None = None,
    findings: Sequence[Finding] | None = None,
) -> Document:
    stuck = verdict.state == "hung" or verdict.had_hung
    pulses = job.pulses if job else {}
    places = {rank: (p.phase, p.stack) for rank, p in pulses.items() if stuck}
    places |= {c.rank: (c.phase or "", c.stack) for c in verdict.culprits if stuck and c.stack}
    groups = stacks.alike(places)
    tables = [_culprits(verdict)] if verdict.culprits else []
    usual = max((each.step_seconds or 0 for each in pulses.values()), default=0)
    return Document(
        title=f"{path}: {verdict.state}",
        summary=f"{verdict.headline}\n{verdict.evidence}".strip(),
        tables=tables + ([stacks.table(groups, depth=1)] if len(places) > 1 else []),
        findings=findings,
        healthy="No finding in the latest steps.",
        warnings=warnings,
        next_command=_next(path, verdict, job),
        data={
            "state": verdict.state,
            "step": verdict.step,
            "culprits": verdict.culprits,
            "evidence": f"{verdict.headline} {verdict.evidence}".strip(),
            "had_hung": verdict.had_hung,
            "seconds_since_progress": verdict.idle_seconds,
            "step_ms": 1000 * usual or None,
            "stacks": stacks.as_data(groups),
        },
    )


def _culprits(verdict: Verdict) -> Table:
    rows = [
        [
            each.rank,
            each.host,
            each.step,
            each.phase,
            "\n".join(filter(None, [each.collective, stacks.shown(each.stack, 4 if first else 1)])),
        ]
        for each in verdict.culprits[:_MOST_CULPRITS]
        for first in [each is verdict.culprits[0]]
    ]
    left = len(verdict.culprits) - len(rows)
    return Table(
        "Culprits" if verdict.state == "hung" or verdict.had_hung else "The first to fail",
        ["Rank", "Host", "Step", "Phase", "Where"],
        rows,
        f"And {left:,} more, which --json lists." if left else "",
    )


def _next(path: Path, verdict: Verdict, job: Job | None) -> str:
    quoted = shlex.quote(str(path))
    if job is None:
        return f"hotpath status {quoted} --json"
    if verdict.state == "hung":
        ranks = [each.rank for each in verdict.culprits if each.rank in job.heard][:1]
        return f"hotpath capture {quoted} stacks" + "".join(f" --ranks {rank}" for rank in ranks)
    return (
        f"hotpath status {quoted} --follow"
        if verdict.state == "starting"
        else f"hotpath report {quoted}"
    )
