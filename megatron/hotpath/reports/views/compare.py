"""The document that `hotpath compare` shows."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from megatron.hotpath.analysis.comparison import Change, Comparison
from megatron.hotpath.analysis.steps import StepTimes
from megatron.hotpath.reports import Document, Table
from megatron.hotpath.reports.document import Cell


@dataclass(frozen=True)
class Side:
    path: Path
    kind: str  # "record" or "trace"
    times: StepTimes


def describe(a: Side, b: Side, result: Comparison, limit: float | None) -> Document:
    """`limit` is --fail-over."""
    sides, step = {"a": a, "b": b}, result.step
    failed = step.fails(limit)
    warnings = _warnings(a, b, step)
    if step.is_over(limit) and not failed:
        warnings.append(
            f"The step is over the limit of {limit:g}%, but within the noise; record more steps."
        )
    changes = {**result.phases, "step": step}
    return Document(
        title=f"A: {a.path}\nB: {b.path}",
        summary=sentence(step),
        tables=[
            Table(
                "Mean time per step",
                ["Phase", "A ms", "B ms", "Change", "%", "Noise ±", "Verdict", "Most on rank"],
                [_row(name, change) for name, change in changes.items()],
                f"A has {len(a.times.steps):,} steps and B {len(b.times.steps):,}. Noise is the "
                "95% interval. The step leaves out checkpoints and evaluation.",
            )
        ],
        warnings=warnings,
        next_command=f"hotpath {'report' if b.kind == 'record' else 'trace'} "
        + shlex.quote(str(b.path)),
        data={
            **{
                name: {
                    "path": side.path,
                    "kind": side.kind,
                    "steps": len(side.times.steps),
                    "ranks": len(side.times.ranks),
                }
                for name, side in sides.items()
            },
            "step": step,
            "phases": result.phases,
            "gate": None if limit is None else {"fail_over_percent": limit, "passed": not failed},
        },
    )


def _warnings(a: Side, b: Side, step: Change) -> list[str]:
    warnings = [f"A: {text}" for text in a.times.warnings]
    warnings += [f"B: {text}" for text in b.times.warnings]
    if a.kind != b.kind:
        warnings.append(
            "One side is a trace and the other a step record: the profiler slows a step, and "
            "the two draw their phases differently."
        )
    if len(a.times.ranks) != len(b.times.ranks):
        warnings.append(f"Ranks differ: A has {len(a.times.ranks)} and B {len(b.times.ranks)}.")
    if step.noise_ms is None:
        warnings.append("A side has a single step, so a change cannot be told from noise.")
    return warnings


def sentence(step: Change) -> str:
    figures = f"{step.a_ms:,.2f} ms to {step.b_ms:,.2f} ms"
    if step.change_percent is not None:
        figures += f" ({step.change_percent:+.1f}%)"
    verdict = {"within noise": "which is within the noise", "noise unknown": "with unknown noise"}
    return f"The step went from {figures}, {verdict.get(step.verdict, f'so B is {step.verdict}')}."


def _row(name: str, change: Change) -> list[Cell]:
    figures = change.a_ms, change.b_ms, change.change_ms, change.change_percent, change.noise_ms
    return [name, *figures, change.verdict, change.rank]
