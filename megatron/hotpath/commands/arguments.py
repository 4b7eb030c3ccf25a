"""Flags that several commands share."""

import argparse
import sys
from collections.abc import Iterable

from megatron.hotpath.analysis.findings import CAUSES, Finding
from megatron.hotpath.base.errors import EXIT_CHECK_FAILED, UsageError
from megatron.hotpath.base.text import parse_steps


def add_steps(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--steps", metavar="A-B", type=_window, help=meaning)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="NAME",
        help="of a job that trains several models, the one to look at, such as critic or model-2",
    )


def _window(text: str) -> range:
    if not (steps := parse_steps(text)):
        raise argparse.ArgumentTypeError(f"expected first and last step, as in 100-200: {text!r}")
    return steps


def add_fail_on(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fail-on",
        action="append",
        default=[],
        metavar="CAUSE[,CAUSE]",
        help=f"exit with {EXIT_CHECK_FAILED} if a finding has this cause: {', '.join(CAUSES)}",
    )


def failing_causes(args: argparse.Namespace) -> list[str]:
    """Return the causes that --fail-on names, and refuse any that does not exist."""
    failing = [cause.strip() for causes in args.fail_on for cause in causes.split(",")]
    if unknown := [cause for cause in failing if cause not in CAUSES]:
        raise UsageError(f"--fail-on: no cause is called {unknown[0]!r}; use {', '.join(CAUSES)}")
    return failing


def exit_code(args: argparse.Namespace, findings: Iterable[Finding]) -> int:
    """Return 3, and say why on stderr, if a finding has a cause of --fail-on. Otherwise 0."""
    if failed := sorted({finding.cause for finding in findings} & set(failing_causes(args))):
        print(f"hotpath {args.verb}: found {', '.join(failed)} (--fail-on)", file=sys.stderr)
        return EXIT_CHECK_FAILED
    return 0
