"""hotpath compare A B: what changed per phase between two runs or two sets of traces."""

import argparse
import math
import sys
from dataclasses import replace
from pathlib import Path

from megatron.hotpath.analysis.results.compare import compare
from megatron.hotpath.analysis.sources.records import models
from megatron.hotpath.analysis.sources.records.reader import record_files, within_memory
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.base.errors import EXIT_CHECK_FAILED, UsageError
from megatron.hotpath.commands import arguments
from megatron.hotpath.reports import show
from megatron.hotpath.reports.views.compare import describe, step_sentence


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "a", metavar="A", type=Path, help="the baseline: a run's folder, a trace, or traces' folder"
    )
    parser.add_argument("b", metavar="B", type=Path, help="the run to compare with the baseline")
    arguments.add_steps(parser, "of a recorded run, look at these steps only")
    arguments.add_model(parser)
    parser.add_argument(
        "--fail-over",
        metavar="PERCENT",
        type=_percent,
        help="exit with 3 if B's step is slower by more than this, and by more than the noise",
    )


def main(args: argparse.Namespace) -> int:
    with within_memory():
        result = compare(_load(args.a, args), _load(args.b, args), args.fail_over)
    show(describe(result, args.a, args.b), as_json=args.json)
    if result.gate and not result.gate.passed:
        why = f"over the limit of {args.fail_over:g}%. {step_sentence(result.step)}"
        print(f"hotpath compare: {why}", file=sys.stderr)
        return EXIT_CHECK_FAILED
    return 0


def _load(path: Path, args: argparse.Namespace) -> Run:
    """Read the step record at `path`, or else the traces there."""
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    if record_files(path):
        name, run, others = models.choose(path, args.steps, None, args.model)
        unseen = [
            f"These are the steps of `{name}`. To compare those of `{other}`, add --model {other}."
            for other in list(others)[: not args.model]
        ]
        # A comparison replays nothing, so free the times of the passes before the next run loads.
        return replace(run, batches=(), warnings=[*run.warnings, *unseen])
    # Imported here so that comparing two records does not pay for the trace reader's imports.
    from megatron.hotpath.analysis.sources.traces.host_run import load_host_run

    try:
        return load_host_run([path])
    except UsageError as error:
        raise UsageError(f"no step record in {path}, nor usable traces: {error}") from error


def _percent(text: str) -> float:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a percentage of 0 or more, as in 5: {text!r}")
    return value
