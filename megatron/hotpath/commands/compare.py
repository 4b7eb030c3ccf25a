"""hotpath compare A B: what changed per phase between two runs or two sets of traces."""

import argparse
import math
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from megatron.hotpath.analysis.comparison import Change, compare
from megatron.hotpath.analysis.runs.reader import load_run, record_files
from megatron.hotpath.analysis.steps import StepTimes
from megatron.hotpath.errors import EXIT_GATE, UsageError
from megatron.hotpath.render import Document, Table, show
from megatron.hotpath.render.document import Cell


@dataclass(frozen=True)
class Side:
    path: Path
    kind: str  # "record" or "trace"
    times: StepTimes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "a", metavar="A", type=Path, help="the baseline: a run's folder, a trace, or traces' folder"
    )
    parser.add_argument("b", metavar="B", type=Path, help="the one to judge against it")
    parser.add_argument(
        "--fail-over",
        metavar="PERCENT",
        type=_percent,
        help="exit with 3 if B's step is slower by more than this, and by more than the noise",
    )


def main(args: argparse.Namespace) -> int:
    sides = {"a": _load(args.a), "b": _load(args.b)}
    a, b = sides.values()
    result = compare(a.times, b.times)
    step, limit = result.step, args.fail_over
    over = limit is not None and step.change_ms > step.a_ms * limit / 100
    failed = over and step.verdict != "within noise"
    warnings = _warnings(a, b, step)
    if over and not failed:
        warnings.append(
            f"The step is over the limit of {limit:g}%, but within the noise; record more steps."
        )
    changes = {**result.phases, "step": step}
    document = Document(
        title=f"A: {a.path}\nB: {b.path}",
        summary=_sentence(step),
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
    show(document, as_json=args.json)
    if failed:
        print(f"hotpath compare: over the limit of {limit:g}%. {_sentence(step)}", file=sys.stderr)
    return EXIT_GATE if failed else 0


def _load(path: Path) -> Side:
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    if record_files(path):
        return Side(path, "record", load_run(path).step_times())
    from megatron.hotpath.analysis.traces import load_steps

    try:
        times = load_steps([path])
    except UsageError as error:
        raise UsageError(f"no step record in {path}, nor usable traces: {error}") from error
    if not len(times.steps):
        raise UsageError(f"{path} has no steps to compare")
    return Side(path, "trace", times)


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


def _sentence(step: Change) -> str:
    figures = f"{step.a_ms:,.2f} ms to {step.b_ms:,.2f} ms"
    if step.change_percent is not None:
        figures += f" ({step.change_percent:+.1f}%)"
    verdict = {"within noise": "which is within the noise", "noise unknown": "with unknown noise"}
    return f"The step went from {figures}, {verdict.get(step.verdict, f'so B is {step.verdict}')}."


def _row(name: str, change: Change) -> list[Cell]:
    figures = change.a_ms, change.b_ms, change.change_ms, change.change_percent, change.noise_ms
    return [name, *figures, change.verdict, change.rank]


def _percent(text: str) -> float:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a percentage of 0 or more, as in 5: {text!r}")
    return value
