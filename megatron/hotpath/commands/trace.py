"""`hotpath trace PATH...`: what a PyTorch or Nsight Systems trace says about a slow step."""

import argparse

from megatron.hotpath.analysis.sources.traces.job import load_job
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
    failing = arguments.failing_causes(args)
    document = describe(load_job(args.paths), args.paths, args.html, failing)
    show(document, as_json=args.json, html=args.html)
    return arguments.exit_code(args, document.findings or ())
