"""The document that `hotpath status` shows."""

import shlex

from megatron.hotpath.analysis.failures.failure import Failure
from megatron.hotpath.analysis.hangs import StatusResult
from megatron.hotpath.liveness.culprits import JobStatus
from megatron.hotpath.reports import Document, Table
from megatron.hotpath.reports.document import Cell
from megatron.hotpath.reports.views import stacks

_MOST_CULPRITS = 4


def describe(result: StatusResult) -> Document:
    status, groups = result.status, result.stack_groups
    tables = [_culprits(status)] if status.culprits else []
    if sum(len(group.ranks) for group in groups) > 1:
        tables.append(stacks.table(groups, depth=1))
    return Document(
        title=f"{result.directory}: {status.state}",
        summary="\n".join(summary(status, result.failure)),
        failure=result.failure,
        tables=tables,
        findings=result.findings,
        healthy="No finding in the latest steps.",
        warnings=result.warnings,
        next_command=_next_command(result),
        data={
            "state": status.state,
            "step": status.step,
            "failure": result.failure,
            "culprits": status.culprits,
            "evidence": f"{status.headline} {status.evidence}".strip(),
            "had_hung": status.had_hung,
            "had_stalled": status.had_stalled,
            "seconds_since_progress": status.idle_seconds,
            "step_ms": result.step_ms,
            "stacks": groups,
        },
    )


def summary(status: JobStatus, failure: Failure | None) -> list[str]:
    """Return the first lines for a job in this state, without what its failure will say."""
    if failure is None:
        return [line for line in (status.headline, status.evidence) if line]
    repeats = status.evidence in failure.evidence
    return [status.short_headline] if repeats else [status.short_headline, status.evidence]


def _culprits(status: JobStatus) -> Table:
    rows: list[list[Cell]] = []
    for each in status.culprits[:_MOST_CULPRITS]:
        stack = stacks.shown(each.stack, depth=1 if rows else 4)
        where = "\n".join(filter(None, [each.collective, stack]))
        rows.append([each.rank, each.host, each.step, each.phase, where])
    left = len(status.culprits) - len(rows)
    return Table(
        "Culprits" if status.shows_a_stall else "The first to fail",
        ["Rank", "Node", "Step", "Phase", "Where"],
        rows,
        f"--json lists {left:,} more ranks." if left else "",
    )


def _next_command(result: StatusResult) -> str:
    follow_up, directory = result.follow_up, shlex.quote(str(result.directory))
    if follow_up is None:
        return ""
    if follow_up.action == "doctor":
        return "hotpath doctor"
    if follow_up.action == "report":
        return f"hotpath report {directory}"
    ranks = "" if follow_up.rank is None else f" --ranks {follow_up.rank}"
    return f"hotpath capture {directory} stacks{ranks}"
