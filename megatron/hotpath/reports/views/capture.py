"""The document that `hotpath capture` shows."""

import shlex
from collections.abc import Mapping

import msgspec

from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats.request import Answer
from megatron.hotpath.liveness.captures import CaptureResult
from megatron.hotpath.reports import Document, Table
from megatron.hotpath.reports.views import layers, memory, stacks

_MOST_AUDITS = 3


def describe(result: CaptureResult) -> Document:
    warnings = [
        f"Nothing from {name_numbers('rank', ranks)}: {reason}."
        for reason, ranks in result.refusals.items()
    ]
    if result.unanswered:
        warnings.append(f"No answer from {name_numbers('rank', result.unanswered)}.")

    when = f", in {name_numbers('step', result.steps)}" if result.steps else ""
    summary = f"From {name_numbers('rank', result.answers)}{when}."
    tables, next_command = [], f"hotpath report {shlex.quote(str(result.job_directory))}"
    if result.kind == "stacks":
        tables = [stacks.table(result.stack_groups, depth=6), *_threads_and_groups(result.answers)]
        next_command = ""  # `status` and `report` lead here, and have nothing more to show
    elif result.kind == "audit":
        summary = "\n".join([summary, *_audits(result)])
    elif result.kind == "modules":
        tables = layers.tables(result.answers)
    elif result.kind == "memory":
        tables = memory.holders(result.answers)
    elif result.answers:
        next_command = f"hotpath trace {shlex.quote(str(result.directory))}"
    return Document(
        title=f"Capture in {result.directory}",
        summary=summary,
        tables=[table for table in tables if table.rows],
        warnings=warnings,
        next_command=next_command,
        data={
            "kind": result.kind,
            "directory": result.directory,
            "steps": result.steps,
            "ranks": list(result.answers),
            "answers": msgspec.to_builtins(list(result.answers.values())),
        },
    )


def _threads_and_groups(answers: Mapping[int, Answer]) -> list[Table]:
    """Return tables of the first rank's threads, children and process groups.

    The answer files and --json have every rank's.
    """
    for rank, answer in answers.items():
        if stall := answer.stall:
            rows = [[name, stacks.shown(stack, 1)] for name, stack in stall.threads.items()]
            for child in stall.children:
                name = f"process {child.pid} ({child.name}), {child.state}"
                rows.append([name, stacks.shown(child.stack, 1)])
            groups = stall.calls.groups.values() if stall.calls else []
            calls = [[g.description, g.last_begun, g.last_finished] for g in groups if g.last_begun]
            return [
                Table(
                    f"Threads and children of rank {rank}", ["Name", "Stack, innermost last"], rows
                ),
                Table(
                    f"Process groups of rank {rank}",
                    ["Group", "Last begun", "Last finished"],
                    calls,
                ),
            ]
    return []


def _audits(result: CaptureResult) -> list[str]:
    """Return the lines of one audit for each group of ranks that have the same call sites."""
    lines = []
    for first, *rest in result.audit_groups[:_MOST_AUDITS]:
        lines += ["", *result.answers[first].audit]
        if rest:
            lines.append(f"The same calls on {name_numbers('rank', rest)}.")
    if (left := len(result.audit_groups) - _MOST_AUDITS) > 0:
        lines.append(f"--json lists {left} more audits.")
    return [*lines, "Loader workers are audited only in a job with --hotpath-audit-steps."]
