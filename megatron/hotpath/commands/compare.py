"""hotpath compare A B: what changed per phase between two runs or two sets of traces."""

import argparse
import math
import sys
from pathlib import Path

from megatron.hotpath.analysis.comparison import compare
from megatron.hotpath.analysis.records.for_comparing import step_times
from megatron.hotpath.analysis.sources.records.reader import load_run, record_files, within_memory
from megatron.hotpath.base.errors import EXIT_CHECK_FAILED, UsageError
from megatron.hotpath.commands import arguments
from megatron.hotpath.reports import show
from megatron.hotpath.reports.views.compare import Side, describe, sentence


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "a", metavar="A", type=Path, help="the baseline: a run's folder, a trace, or traces' folder"
    )
    parser.add_argument("b", metavar="B", type=Path, help="the one to judge against it")
    arguments.add_steps(parser, "of a recorded run, look at these steps only")
    parser.add_argument(
        "--fail-over",
        metavar="PERCENT",
        type=_percent,
        help="exit with 3 if B's step is slower by more than this, and by more than the noise",
    )


def main(args: argparse.Namespace) -> int:
    with within_memory():
        a, b = _load(args.a, args.steps), _load(args.b, args.steps)
        result, limit = compare(a.times, b.times), args.fail_over
    failed = result.step.fails(limit)
    show(describe(a, b, result, limit), as_json=args.json)
    if failed:
        why = f"over the limit of {limit:g}%. {sentence(result.step)}"
        print(f"hotpath compare: {why}", file=sys.stderr)
    return EXIT_CHECK_FAILED if failed else 0


def _load(path: Path, window: range | None) -> Side:
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    if record_files(path):
        return Side(path, "record", step_times(load_run(path, window)))
    from megatron.hotpath.analysis.sources.traces.for_comparing import load_steps

    try:
        times = load_steps([path])
    except UsageError as error:
        raise UsageError(f"no step record in {path}, nor usable traces: {error}") from error
    if not len(times.steps):
        raise UsageError(f"{path} has no steps to compare")
    return Side(path, "trace", times)


def _percent(text: str) -> float:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a percentage of 0 or more, as in 5: {text!r}")
    return value
