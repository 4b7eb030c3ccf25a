"""hotpath report DIR: where a recorded run's time went, and why its steps are slow."""

import argparse
from pathlib import Path

from megatron.hotpath.analysis.sources.records.reader import load_run
from megatron.hotpath.base.text import parse_steps
from megatron.hotpath.reports import show
from megatron.hotpath.reports.views.report import describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", metavar="DIR", type=Path, help="a run's --hotpath-dir or --tensorboard-dir"
    )
    parser.add_argument("--steps", metavar="A-B", type=_window, help="look at these steps only")
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write one HTML page")


def main(args: argparse.Namespace) -> int:
    run = load_run(args.directory, args.steps)
    show(describe(run, args.html, args.steps), as_json=args.json, html=args.html)
    return 0


def _window(text: str) -> range:
    if not (steps := parse_steps(text)):
        raise argparse.ArgumentTypeError(f"expected first and last step, as in 100-200: {text!r}")
    return steps
