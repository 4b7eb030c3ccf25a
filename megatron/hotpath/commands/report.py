"""hotpath report DIR: where a recorded run's time went, and why its steps are slow."""

import argparse
import math
from pathlib import Path

from megatron.hotpath.analysis.results.report import analyze_record
from megatron.hotpath.analysis.sources.records.reader import within_memory
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.commands import arguments
from megatron.hotpath.reports import show
from megatron.hotpath.reports.views.report import Options, describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", metavar="DIR", type=Path, help="a run's --hotpath-dir or --tensorboard-dir"
    )
    arguments.add_steps(parser, "look at these steps only")
    parser.add_argument(
        "--attempt", metavar="N", type=int, help="look only at the job's Nth start, counting from 1"
    )
    parser.add_argument(
        "--peak-tflops", metavar="N", type=float, help="one GPU's peak without sparsity, for MFU"
    )
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write one HTML page")
    arguments.add_model(parser)
    arguments.add_fail_on(parser)


def main(args: argparse.Namespace) -> int:
    failing = arguments.failing_causes(args)
    if args.peak_tflops is not None and not 0 < args.peak_tflops < math.inf:
        raise UsageError("--peak-tflops must be above 0")
    with within_memory():
        result = analyze_record(
            args.directory, args.steps, args.attempt, args.peak_tflops, failing, args.model
        )
        document = describe(result, Options(args.html, args.steps, args.attempt, args.model))
        show(document, as_json=args.json, html=args.html)
    return arguments.exit_code(args, result.findings)
