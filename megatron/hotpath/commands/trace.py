"""`hotpath trace PATH...`: what a PyTorch profiler trace says about a slow step."""

import argparse

from megatron.hotpath.analysis.sources.traces.job import load_job
from megatron.hotpath.analysis.traces.arrivals import compare_arrivals
from megatron.hotpath.analysis.traces.diagnose import diagnose
from megatron.hotpath.commands import arguments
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
    arguments.add_fail_on(parser)


def main(args: argparse.Namespace) -> int:
    failing = arguments.failing_causes(args)
    job = load_job(args.paths)
    arrivals, unmatched = compare_arrivals(job.summaries)
    findings = diagnose(job.summaries, arrivals)
    warnings = [*job.warnings, *unmatched, *unchecked(failing, job.summaries, arrivals)]
    document = describe(
        job.summaries, arrivals, findings, warnings, next_command(args.paths, args.html, findings)
    )
    show(document, as_json=args.json, html=args.html)
    return arguments.exit_code(args, findings)
