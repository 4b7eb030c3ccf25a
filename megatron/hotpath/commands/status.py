"""hotpath status DIR: whether a job is running, and which rank has hung or failed if not."""

import argparse
import contextlib
import dataclasses
import json
import sys
import time
from pathlib import Path

from megatron.hotpath.analysis import hangs
from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.analysis.results.metrics import job_metrics
from megatron.hotpath.analysis.sources import flight_recorder
from megatron.hotpath.base.errors import EXIT_CHECK_FAILED, UsageError
from megatron.hotpath.liveness import pulses
from megatron.hotpath.reports import prometheus, show
from megatron.hotpath.reports.as_json import to_json
from megatron.hotpath.reports.views.status import describe

_REFRESH_SECONDS = 5
_FINDINGS_SECONDS = 30
_LATEST_STEPS = 100
_CLEAR = "\x1b[H\x1b[2J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        metavar="DIR",
        type=Path,
        help="a run's --hotpath-dir or --tensorboard-dir, or a folder of flight-recorder dumps",
    )
    parser.add_argument("--follow", action="store_true", help="refresh until the job ends")
    parser.add_argument(
        "--prometheus",
        action="store_true",
        help="print the state and the latest steps' figures in Prometheus's text format",
    )
    parser.add_argument(
        "--fail-on",
        action="append",
        default=[],
        choices=["stalled", "hung", "stopped"],
        help="exit with 3 in this state; may be repeated. A hung job is stalled too",
    )


def main(args: argparse.Namespace) -> int:
    path = args.directory
    if "stalled" in args.fail_on:
        args.fail_on = [*args.fail_on, "hung"]
    if args.prometheus and args.json:
        raise UsageError("--prometheus and --json are two formats; give one of them")
    if args.prometheus and args.follow:
        raise UsageError("--prometheus prints once; leave out --follow, and run it from cron")
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    directory = pulses.find(path)
    if directory and args.follow:
        result = _follow(directory, args)
    else:
        job, result = hangs.of_directory(directory) if directory else (None, _of_dumps(path))
        if args.prometheus:
            result = dataclasses.replace(result, directory=directory or path)  # a steady label
            # The format is UTF-8, whatever the locale that cron gives us.
            sys.stdout.buffer.write(prometheus.as_text(job_metrics(result, job)).encode())
        else:
            show(describe(result), as_json=args.json)
    return EXIT_CHECK_FAILED if result.status.state in args.fail_on else 0


def _of_dumps(path: Path) -> hangs.StatusResult:
    if (dumps := flight_recorder.load(path)) is None:
        raise UsageError(
            f"{path} holds neither heartbeats nor flight-recorder dumps. A job writes heartbeats "
            "into its --hotpath-dir or --tensorboard-dir, from the time that Megatron initialises"
        )
    return hangs.of_dumps(path, dumps)


def _follow(directory: Path, args: argparse.Namespace) -> hangs.StatusResult:
    """Print the status until the job ends or reaches a --fail-on state. Return the last status."""
    findings, analysed_at = None, 0.0
    while True:
        result = hangs.of_directory(directory).result
        if result.status.state == "running":
            if time.monotonic() - analysed_at > _FINDINGS_SECONDS:
                findings = _latest_findings(result.directory, result.status.step or 0)
                analysed_at = analysed_at if findings is None else time.monotonic()
            result = dataclasses.replace(result, findings=findings)
        document = describe(result)
        if args.json:
            print(json.dumps(to_json(document)))
        else:
            print(_CLEAR if sys.stdout.isatty() else "\n", end="")
            show(document)
        sys.stdout.flush()
        if result.status.state in ("finished", "stopped", *args.fail_on):
            return result
        time.sleep(_REFRESH_SECONDS)


def _latest_findings(directory: Path, step: int) -> list[Finding] | None:
    # Imported here, since numpy takes longer to import than a plain `status` takes to run.
    from megatron.hotpath.analysis.diagnosis.diagnose import diagnose
    from megatron.hotpath.analysis.sources.records.reader import load_run

    with contextlib.suppress(UsageError):  # no step is recorded yet
        return diagnose(load_run(directory, range(step - _LATEST_STEPS, step + 1))).findings
    return None
