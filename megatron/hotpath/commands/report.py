"""hotpath report DIR: where a recorded run's time went, and why its steps are slow."""

import argparse
import contextlib
from pathlib import Path

from megatron.hotpath.analysis.sources.records.reader import load_run
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.text import parse_steps
from megatron.hotpath.liveness import pulses, verdict
from megatron.hotpath.liveness.culprits import Verdict
from megatron.hotpath.reports import Document, show
from megatron.hotpath.reports.views.report import describe, led_by


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", metavar="DIR", type=Path, help="a run's --hotpath-dir or --tensorboard-dir"
    )
    parser.add_argument("--steps", metavar="A-B", type=_window, help="look at these steps only")
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write one HTML page")


def main(args: argparse.Namespace) -> int:
    trouble = _hang_or_crash(args.directory)
    try:
        document = describe(load_run(args.directory, args.steps), args.html, args.steps)
    except UsageError:
        if trouble is None or args.steps:
            raise
        document = Document(f"Step report for {args.directory}", data={"steps": 0, "ranks": 0})
    show(led_by(*trouble, document) if trouble else document, as_json=args.json, html=args.html)
    return 0


def _hang_or_crash(path: Path) -> tuple[Verdict, Path] | None:
    with contextlib.suppress(UsageError):  # the record may be readable all the same
        if directory := pulses.find(path):
            now = verdict.of(pulses.read(directory))
            if now.state == "hung" or now.had_hung or now.culprits:
                return now, directory
    return None


def _window(text: str) -> range:
    if not (steps := parse_steps(text)):
        raise argparse.ArgumentTypeError(f"expected first and last step, as in 100-200: {text!r}")
    return steps
