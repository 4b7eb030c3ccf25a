"""hotpath capture DIR KIND: look inside a running job, without restarting it."""

import argparse
import sys
from pathlib import Path
from typing import get_args

from megatron.hotpath.base.errors import EXIT_FAILED, UsageError
from megatron.hotpath.base.text import parse_steps
from megatron.hotpath.formats import request
from megatron.hotpath.liveness import captures, pulses
from megatron.hotpath.reports import show
from megatron.hotpath.reports.views.capture import describe

_MOST_RANKS = 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", metavar="DIR", type=Path, help="a run's --hotpath-dir or --tensorboard-dir"
    )
    parser.add_argument("kind", choices=get_args(request.Kind))
    parser.add_argument(
        "--steps", type=int, default=2, metavar="N", help="how many steps to capture (default: 2)"
    )
    parser.add_argument(
        "--ranks",
        nargs="+",
        type=_parse_ranks,
        default=[],
        help="which ranks, such as 0,8-15 (default: all)",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="how long to wait for the answers (default: based on the step time)",
    )


def main(args: argparse.Namespace) -> int:
    if not 1 <= args.steps <= request.MOST_STEPS:
        raise UsageError(f"--steps must be from 1 to {request.MOST_STEPS}")
    if args.timeout is not None and not args.timeout > 0:
        raise UsageError("--timeout must be above 0")
    if (directory := pulses.find(args.directory)) is None:
        raise UsageError(f"no job has its --hotpath-dir or --tensorboard-dir at {args.directory}")
    job = pulses.read(directory)
    ranks = sorted({rank for some in args.ranks for rank in some})
    asked = captures.ask(job, args.kind, args.steps, ranks)
    when = "" if args.kind == "stacks" else f" from step {asked.first_step}"
    _print_progress(f"asked for {args.kind}{when}")
    result = captures.collect(job, asked, args.timeout, _print_progress)
    show(describe(result), as_json=args.json)
    return 0 if result.answers else EXIT_FAILED


def _print_progress(text: str) -> None:
    print(f"hotpath capture: {text}", file=sys.stderr, flush=True)


def _parse_ranks(text: str) -> list[int]:
    spans = [parse_steps(part) for part in text.split(",")]
    if not all(span and span.stop <= _MOST_RANKS for span in spans):
        raise argparse.ArgumentTypeError(f"expected ranks such as 0,8-15: {text!r}")
    return [rank for span in spans for rank in span or ()]
