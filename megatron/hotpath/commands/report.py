"""hotpath report DIR: where a recorded run's time went, and why its steps are slow."""

import argparse
import contextlib
import dataclasses
import math
from pathlib import Path

from megatron.hotpath.analysis.sources.records.reader import load_run, within_memory
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.commands import arguments
from megatron.hotpath.liveness import pulses, verdict
from megatron.hotpath.liveness.culprits import Verdict
from megatron.hotpath.reports import Document, show
from megatron.hotpath.reports.views.report import Options, describe, led_by, of_no_step


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", metavar="DIR", type=Path, help="a run's --hotpath-dir or --tensorboard-dir"
    )
    arguments.add_steps(parser, "look at these steps only")
    parser.add_argument("--attempt", metavar="N", type=int, help="and at this attempt, from 1")
    parser.add_argument(
        "--peak-tflops", metavar="N", type=float, help="one GPU's peak without sparsity, for MFU"
    )
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write one HTML page")
    arguments.add_fail_on(parser)


def main(args: argparse.Namespace) -> int:
    failing = arguments.failing_causes(args)
    if args.peak_tflops is not None and not 0 < args.peak_tflops < math.inf:
        raise UsageError("--peak-tflops must be above 0")
    with within_memory():
        document = _document(args)
        if "host_sync" in failing:
            unseen = "--fail-on host_sync checks nothing here: it takes `hotpath trace` to see one."
            document = dataclasses.replace(document, warnings=[*document.warnings, unseen])
        show(document, as_json=args.json, html=args.html)
    return arguments.exit_code(args, document.findings or ())


def _document(args: argparse.Namespace) -> Document:
    now, watched = _verdict(args.directory)
    trouble = now and (now.state == "hung" or now.had_hung or now.culprits)
    try:
        run = load_run(args.directory, args.steps, args.attempt)
    except UsageError:
        if not trouble or args.steps or args.attempt is not None:
            raise
        document = of_no_step(args.directory)
    else:
        if args.attempt not in (None, len(run.attempts)):
            now = None  # the watchdog speaks of the newest attempt only
        document = describe(
            run, Options(args.html, args.steps, args.attempt, args.peak_tflops), now
        )
    return led_by(now, watched, document) if now and trouble else document


def _verdict(path: Path) -> tuple[Verdict | None, Path]:
    with contextlib.suppress(UsageError):  # the record may be readable all the same
        if directory := pulses.find(path):
            return verdict.of(pulses.read(directory)), directory
    return None, path
