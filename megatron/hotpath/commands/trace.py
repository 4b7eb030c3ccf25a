"""`hotpath trace PATH...`: what a PyTorch profiler trace says about a slow step."""

import argparse
import sys

from megatron.hotpath.analysis.findings import CAUSES
from megatron.hotpath.analysis.sources.traces.job import load_job
from megatron.hotpath.analysis.traces.arrivals import compare_arrivals
from megatron.hotpath.analysis.traces.diagnose import diagnose
from megatron.hotpath.base.errors import EXIT_CHECK_FAILED, UsageError
from megatron.hotpath.reports import show
from megatron.hotpath.reports.views.trace import describe, next_command, unchecked


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="trace files, a folder of them, or a run's TensorBoard directory",
    )
    parser.add_argument("--html", metavar="FILE", help="also write one self-contained page")
    parser.add_argument(
        "--fail-on",
        action="append",
        default=[],
        metavar="CAUSE[,CAUSE]",
        help=f"exit with {EXIT_CHECK_FAILED} if a finding has this cause: {', '.join(CAUSES)}",
    )


def main(args: argparse.Namespace) -> int:
    failing = [cause.strip() for causes in args.fail_on for cause in causes.split(",")]
    if unknown := [cause for cause in failing if cause not in CAUSES]:
        raise UsageError(f"--fail-on: no cause is called {unknown[0]!r}; use {', '.join(CAUSES)}")
    job = load_job(args.paths)
    arrivals, unmatched = compare_arrivals(job.summaries)
    findings = diagnose(job.summaries, arrivals)
    warnings = [*job.warnings, *unmatched, *unchecked(failing, job.summaries, arrivals)]
    document = describe(
        job.summaries, arrivals, findings, warnings, next_command(args.paths, args.html, findings)
    )
    show(document, as_json=args.json, html=args.html)
    if failed := sorted({finding.cause for finding in findings} & set(failing)):
        print(f"hotpath trace: found {', '.join(failed)} (--fail-on)", file=sys.stderr)
        return EXIT_CHECK_FAILED
    return 0
