"""The document that `hotpath capture` shows."""

import re
import shlex
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import msgspec

from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats import request
from megatron.hotpath.formats.request import Answer, Request
from megatron.hotpath.reports import Document, Table
from megatron.hotpath.reports.views import layers, stacks

_MOST_AUDITS = 3


def describe(
    directory: Path, asked: Request, wanted: set[int], answers: Mapping[int, Answer]
) -> Document:
    results = request.results_of(directory, asked)
    given = {rank: answer for rank, answer in sorted(answers.items()) if not answer.refusal}
    refusals = defaultdict(list)
    for rank in answers.keys() - given.keys():
        refusals[answers[rank].refusal].append(rank)
    warnings = [
        f"Nothing from {name_numbers('rank', who)}: {why}." for why, who in refusals.items()
    ]
    if silent := wanted - answers.keys():
        warnings.append(f"No answer from {name_numbers('rank', silent)}.")

    steps = range(asked.first_step, asked.first_step + asked.steps)
    summary = f"From {name_numbers('rank', given)}"
    summary += "." if asked.kind == "stacks" else f", in {name_numbers('step', steps)}."
    tables = []
    if asked.kind == "stacks":
        groups = stacks.alike({rank: (each.phase, each.stack) for rank, each in given.items()})
        tables = [stacks.table(groups, depth=6), *_others(given)]
    elif asked.kind == "audit":
        summary = "\n".join([summary, *_audits(given)])
    elif asked.kind == "modules":
        tables = layers.tables(given)
    verb = f"trace {shlex.quote(str(results))}" if asked.kind == "profile" else ""
    return Document(
        title=f"Capture in {results}",
        summary=summary,
        tables=[table for table in tables if table.rows],
        warnings=warnings,
        next_command=f"hotpath {verb or f'status {shlex.quote(str(directory))}'}",
        data={
            "kind": asked.kind,
            "directory": results,
            "steps": None if asked.kind == "stacks" else steps,
            "ranks": list(given),
            "answers": msgspec.to_builtins(list(given.values())),
        },
    )


def _others(answers: Mapping[int, Answer]) -> list[Table]:
    """Of the first rank only. The files have every rank's."""
    for rank, answer in answers.items():
        if stall := answer.stall:
            rows = [[name, stacks.shown(stack, 1)] for name, stack in stall.threads.items()]
            for child in stall.children:
                name = f"process {child.pid} ({child.name}), {child.state}"
                rows.append([name, stacks.shown(child.stack, 1)])
            groups = stall.calls.groups.values() if stall.calls else []
            calls = [[g.description, g.last_begun, g.last_finished] for g in groups if g.last_begun]
            return [
                Table(f"Threads and children of rank {rank}", ["Name", "Innermost last"], rows),
                Table(f"Groups of rank {rank}", ["Group", "Last begun", "Last finished"], calls),
            ]
    return []


def _audits(answers: Mapping[int, Answer]) -> list[str]:
    """One for each set of ranks whose audits differ only in their figures."""
    groups = defaultdict(list)
    for rank, answer in answers.items():
        groups[frozenset(re.sub(r"[\d.]+", "", line) for line in answer.audit)].append(rank)
    lines = []
    for first, *rest in sorted(groups.values(), key=len)[:_MOST_AUDITS]:
        lines += ["", *answers[first].audit]
        lines += [f"The same calls on {name_numbers('rank', rest)}."] if rest else []
    if len(groups) > _MOST_AUDITS:
        lines.append(f"And {len(groups) - _MOST_AUDITS} more audits, which --json lists.")
    return [*lines, "Loader workers are heard only in a job with --hotpath-audit-steps."]
