"""hotpath trace PATH...: what a PyTorch or Nsight Systems trace says about a slow step."""

import argparse

from megatron.hotpath.analysis.results.trace import analyze_traces
from megatron.hotpath.commands import arguments
from megatron.hotpath.reports import show
from megatron.hotpath.reports.views.trace import describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="trace files or Nsight exports, a folder of them, or a run's TensorBoard directory",
    )
    parser.add_argument("--html", metavar="FILE", help="also write one self-contained page")
    arguments.add_fail_on(parser)


def main(args: argparse.Namespace) -> int:
    result = analyze_traces(args.paths, arguments.failing_causes(args))
    show(describe(result, args.paths, args.html), as_json=args.json, html=args.html)
    return arguments.exit_code(args, result.findings)
