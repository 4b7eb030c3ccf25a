"""hotpath status DIR: whether a job is running, and if it has hung or failed, because of whom."""

import argparse
import contextlib
import json
import sys
import time
from pathlib import Path

from megatron.hotpath.analysis import hangs
from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.analysis.sources import flight_recorder
from megatron.hotpath.base.errors import EXIT_CHECK_FAILED, UsageError
from megatron.hotpath.liveness import pulses, verdict
from megatron.hotpath.reports import Document, show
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
    parser.add_argument("--follow", action="store_true", help="keep looking until the job ends")
    parser.add_argument(
        "--fail-on",
        action="append",
        default=[],
        choices=["hung", "stopped"],
        help="exit with 3 in this state; may be given twice",
    )


def main(args: argparse.Namespace) -> int:
    path = args.directory
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    if (directory := pulses.find(path)) is None:
        show(document := _of_dumps(path), as_json=args.json)
    elif args.follow:
        document = _follow(directory, args)
    else:
        job = pulses.read(directory)
        show(document := describe(directory, verdict.of(job), job.warnings, job), as_json=args.json)
    return EXIT_CHECK_FAILED if document.data["state"] in args.fail_on else 0


def _of_dumps(path: Path) -> Document:
    if (dumps := flight_recorder.load(path)) is None:
        raise UsageError(
            f"{path} holds neither a watchdog's files nor flight-recorder dumps. A job writes the "
            "first into its --hotpath-dir or --tensorboard-dir, once Megatron begins to start"
        )
    return describe(path, hangs.from_dumps(dumps), dumps.warnings)


def _follow(directory: Path, args: argparse.Namespace) -> Document:
    findings, judged = None, 0.0
    while True:
        job = pulses.read(directory)
        now = verdict.of(job)
        if now.state == "running" and time.monotonic() - judged > _FINDINGS_SECONDS:
            findings = _latest_findings(directory, now.step or 0)
            judged = judged if findings is None else time.monotonic()
        shown = findings if now.state == "running" else None
        document = describe(directory, now, job.warnings, job, shown)
        if args.json:
            print(json.dumps(to_json(document)))
        else:
            print(_CLEAR if sys.stdout.isatty() else "\n", end="")
            show(document)
        sys.stdout.flush()
        if now.state in ("finished", "stopped", *args.fail_on):
            return document
        time.sleep(_REFRESH_SECONDS)


def _latest_findings(directory: Path, step: int) -> list[Finding] | None:
    # Only now: numpy takes longer to import than a plain status takes.
    from megatron.hotpath.analysis.diagnosis.diagnose import diagnose
    from megatron.hotpath.analysis.sources.records.reader import load_run

    with contextlib.suppress(UsageError):  # no step is recorded yet
        return diagnose(load_run(directory, range(step - _LATEST_STEPS, step + 1))).findings
    return None
