"""The document that `hotpath compare` shows."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from megatron.hotpath.analysis.comparison import Change, Comparison, Difference
from megatron.hotpath.analysis.step_times import FIGURES, StepTimes
from megatron.hotpath.reports import Document, Table
from megatron.hotpath.reports.document import Cell

_MOST_DIFFERENCES = 30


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
    if result.unseen:
        warnings.append(f"Only one side can show {', '.join(result.unseen)}, which count as other.")
    if step.is_over(limit) and not failed:
        warnings.append(
            f"The step is over the limit of {limit:g}%, but within the noise; record more steps."
        )
    changes = {**result.phases, "step": step}
    return Document(
        title=f"A: {a.path}\nB: {b.path}",
        summary=sentence(step) + _speeds(a, b),
        tables=[
            Table(
                "Mean time per step",
                ["Phase", "A ms", "B ms", "Change", "%", "Noise ±", "Verdict", "Most on rank"],
                [_row(name, change) for name, change in changes.items()],
                f"A has {len(a.times.steps):,} steps and B {len(b.times.steps):,}. Noise is the "
                "95% interval. The step leaves out checkpoints and evaluation.",
            )
        ],
        details=[t for t in (_figures(a, b), _differences(result.differences)) if t.rows],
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
                    "clock": side.times.clock,
                    **{key: side.times.figures.get(key) for key in FIGURES},
                }
                for name, side in sides.items()
            },
            "step": step,
            "phases": result.phases,
            "differences": result.differences,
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
    if a.kind == b.kind and a.times.clock != b.times.clock:
        warnings.append(f"Clocks differ: A has {a.times.clock} times and B {b.times.clock} times.")
    tokens = _known_of_both(a, b, "tokens_per_step")
    both = tokens or _known_of_both(a, b, "microbatches")
    if both and abs(both[0] - both[1]) > 0.01 * both[0]:
        warnings.append(
            f"Batches differ: a step of A has {both[0]:,.0f} "
            f"{'tokens' if tokens else 'microbatches'} and one of B {both[1]:,.0f}. "
            "Go by tokens a second, not by the step's time."
        )
    if step.noise_ms is None:
        warnings.append("A side has a single step, so a change cannot be told from noise.")
    return warnings


def _known_of_both(a: Side, b: Side, key: str) -> tuple[float, float] | None:
    first, second = (side.times.figures.get(key) for side in (a, b))
    return None if first is None or second is None else (first, second)


def _speeds(a: Side, b: Side) -> str:
    if (both := _known_of_both(a, b, "tokens_per_second")) is None:
        return ""
    return f" Tokens a second: {both[0]:,.0f} to {both[1]:,.0f} ({both[1] / both[0] - 1:+.1%})."


def _figures(a: Side, b: Side) -> Table:
    rows: list[list[Cell]] = [
        [name, a.times.figures.get(key), b.times.figures.get(key)] for key, name in FIGURES.items()
    ]
    known = [row for row in rows if row[1:] != [None, None]]
    return Table("", ["", "A", "B"], known, "Calls and waits are per rank and step.")


def _differences(found: list[Difference] | None) -> Table:
    if found == []:
        return Table("", ["What differs"], [["No setting, version or variable that is recorded."]])
    found = found or []
    rows = [[d.kind, d.name, *(v if v is None else str(v) for v in (d.a, d.b))] for d in found]
    more = f"--json has {len(rows) - _MOST_DIFFERENCES} more." * (len(rows) > _MOST_DIFFERENCES)
    return Table("What differs", ["Kind", "Name", "A", "B"], rows[:_MOST_DIFFERENCES], more)


def sentence(step: Change) -> str:
    figures = f"{step.a_ms:,.2f} ms to {step.b_ms:,.2f} ms"
    if step.change_percent is not None:
        figures += f" ({step.change_percent:+.1f}%)"
    verdict = {"within noise": "which is within the noise", "noise unknown": "with unknown noise"}
    return f"The step went from {figures}, {verdict.get(step.verdict, f'so B is {step.verdict}')}."


def _row(name: str, change: Change) -> list[Cell]:
    figures = change.a_ms, change.b_ms, change.change_ms, change.change_percent, change.noise_ms
    return [name, *figures, change.verdict, change.rank]
