"""Words and arranges the result of `hotpath compare`."""

import shlex
from pathlib import Path

from megatron.hotpath.analysis.results.compare import Change, CompareResult, Difference, Side
from megatron.hotpath.base.text import binary_size
from megatron.hotpath.reports import Document, Table
from megatron.hotpath.reports.document import Cell, flops_unit

_MAX_DIFFERENCES = 30
_VERDICTS = {
    "slower": "so B is slower",
    "faster": "so B is faster",
    "within noise": "which is within the noise",
    "noise unknown": "with unknown noise",
}


def describe(result: CompareResult, a_path: Path, b_path: Path) -> Document:
    a, b = result.a, result.b
    changes = {**result.phases, "step": result.step}
    next_verb = "report" if b.kind == "record" else "trace"
    left_out = "checkpoints and evaluation"
    if "outside" in result.phases:
        left_out = "all the time between updates"
    return Document(
        title=f"A: {a_path}\nB: {b_path}",
        summary=step_sentence(result.step) + _speed_sentence(a, b) + _memory_sentence(a, b),
        tables=[
            Table(
                "Mean time per step",
                ["Phase", "A ms", "B ms", "Change", "%", "Noise ±", "Verdict", "Most on rank"],
                [_row(name, change) for name, change in changes.items()],
                f"A has {a.steps:,} steps and B {b.steps:,}. Noise is the 95% interval. "
                f"The step leaves out {left_out}.",
            )
        ],
        details=[t for t in (_figures(a, b), _differences(result.differences)) if t.rows],
        warnings=result.warnings,
        next_command=f"hotpath {next_verb} {shlex.quote(str(b_path))}",
        data={
            "a": {"path": a_path, **vars(a)},
            "b": {"path": b_path, **vars(b)},
            "step": result.step,
            "phases": result.phases,
            "differences": result.differences,
            "gate": result.gate,
        },
    )


def step_sentence(step: Change) -> str:
    figures = f"{step.a_ms:,.2f} ms to {step.b_ms:,.2f} ms"
    if step.change_percent is not None:
        figures += f" ({step.change_percent:+.1f}%)"
    return f"The step went from {figures}, {_VERDICTS[step.verdict]}."


def _speed_sentence(a: Side, b: Side) -> str:
    before, after = a.tokens_per_second, b.tokens_per_second
    if before is None or after is None:
        return ""
    return f" Tokens a second: {before:,.0f} to {after:,.0f} ({after / before - 1:+.1%})."


def _memory_sentence(a: Side, b: Side) -> str:
    before, after = a.peak_allocated_bytes, b.peak_allocated_bytes
    if before is None or after is None:
        return ""
    sizes = f"{binary_size(before)} to {binary_size(after)}"
    return f" Peak GPU memory allocated: {sizes} ({after / before - 1:+.1%})."


def _gib(*sizes: int | None) -> list[Cell]:
    return [size and size / 2**30 for size in sizes]


def _row(name: str, change: Change) -> list[Cell]:
    figures = change.a_ms, change.b_ms, change.change_ms, change.change_percent, change.noise_ms
    return [name, *figures, change.verdict, change.rank]


def _figures(a: Side, b: Side) -> Table:
    tflops = a.tflops_per_gpu, b.tflops_per_gpu
    unit = flops_unit(min(filter(None, tflops), default=1))
    rows: list[list[Cell]] = [
        ["Tokens a second", a.tokens_per_second, b.tokens_per_second],
        [f"{unit.name} on each rank", *(each and each * unit.per_tflops for each in tflops)],
        ["Tokens in a step", a.tokens_per_step, b.tokens_per_step],
        ["Peak GPU memory allocated, GiB", *_gib(a.peak_allocated_bytes, b.peak_allocated_bytes)],
        ["Peak GPU memory reserved, GiB", *_gib(a.peak_reserved_bytes, b.peak_reserved_bytes)],
        ["Peak host memory, GiB", *_gib(a.peak_host_bytes, b.peak_host_bytes)],
        ["Microbatches", a.microbatches, b.microbatches],
        ["Waiting for other ranks, ms", a.wait_ms, b.wait_ms],
        ["Reads", a.read_calls, b.read_calls],
        ["Writes", a.write_calls, b.write_calls],
        ["File calls", a.file_calls, b.file_calls],
        ["Host waits", a.host_waits, b.host_waits],
    ]
    known = [row for row in rows if row[1:] != [None, None]]
    return Table(
        "",
        ["", "A", "B"],
        known,
        "Calls and waits are per rank and step. Memory is the fullest rank's.",
    )


def _differences(found: list[Difference] | None) -> Table:
    if found == []:
        return Table("", ["What differs"], [["No setting, version or variable that is recorded."]])
    rows = [
        [d.kind, d.name, *(value if value is None else str(value) for value in (d.a, d.b))]
        for d in found or ()
    ]
    more = len(rows) - _MAX_DIFFERENCES
    note = f"--json has {more} more." if more > 0 else ""
    return Table("What differs", ["Kind", "Name", "A", "B"], rows[:_MAX_DIFFERENCES], note)
