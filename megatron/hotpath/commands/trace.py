"""`hotpath trace PATH...`: what a PyTorch profiler trace says about a slow step."""

import argparse
import shlex
import sys
from collections.abc import Sequence

from megatron.hotpath.analysis.findings import CAUSES, Finding
from megatron.hotpath.analysis.traces.arrivals import Arrivals, compare_arrivals
from megatron.hotpath.analysis.traces.diagnose import diagnose
from megatron.hotpath.analysis.traces.job import load_job
from megatron.hotpath.analysis.traces.model import RankSummary
from megatron.hotpath.analysis.traces.present import to_document
from megatron.hotpath.errors import EXIT_GATE, UsageError
from megatron.hotpath.render import show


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
        help=f"exit with {EXIT_GATE} if a finding has this cause: {', '.join(CAUSES)}",
    )


def main(args: argparse.Namespace) -> int:
    gates = [cause.strip() for causes in args.fail_on for cause in causes.split(",")]
    if unknown := [cause for cause in gates if cause not in CAUSES]:
        raise UsageError(f"--fail-on: no cause is called {unknown[0]!r}; use {', '.join(CAUSES)}")
    job = load_job(args.paths)
    arrivals, unmatched = compare_arrivals(job.summaries)
    findings = diagnose(job.summaries, arrivals)
    warnings = [*job.warnings, *unmatched, *_blind_gates(gates, job.summaries, arrivals)]
    document = to_document(job.summaries, arrivals, findings, warnings, _next(args, findings))
    show(document, as_json=args.json, html=args.html)
    if failed := sorted({finding.cause for finding in findings} & set(gates)):
        print(f"hotpath trace: found {', '.join(failed)} (--fail-on)", file=sys.stderr)
        return EXIT_GATE
    return 0


def _blind_gates(
    gates: Sequence[str], summaries: Sequence[RankSummary], arrivals: Sequence[Arrivals]
) -> list[str]:
    stacks = any(summary.has_stacks for summary in summaries)
    device = any(summary.device for summary in summaries)
    visible = {
        **dict.fromkeys(("file_io", "checkpoint"), stacks),
        **dict.fromkeys(("host_sync", "exposed_comm", "allocator"), device),
        **dict.fromkeys(("straggler", "stage_imbalance"), bool(arrivals)),
        "gc": stacks or any(summary.gc.count for summary in summaries),
        "data_wait": any(summary.loader.count for summary in summaries),
    }
    return [
        f"--fail-on {cause} checks nothing: these traces cannot show it"
        for cause in gates
        if not visible.get(cause)
    ]


def _next(args: argparse.Namespace, findings: Sequence[Finding]) -> str:
    if any("`hotpath patches`" in finding.advice for finding in findings):
        return "hotpath patches"
    if args.html is None:
        return shlex.join(["hotpath", "trace", *args.paths, "--html", "trace.html"])
    return f"hotpath compare {shlex.quote(args.paths[0])} OTHER_TRACE"
