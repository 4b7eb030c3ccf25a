"""`hotpath doctor`: show what a job started from this folder would find, and what would fail."""

import argparse

from megatron.hotpath.base.errors import EXIT_FAILED
from megatron.hotpath.doctor.checkup import check_machine
from megatron.hotpath.reports import show
from megatron.hotpath.reports.views.doctor import describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data-path",
        nargs="+",
        default=[],
        metavar="PREFIX",
        help="datasets or folders whose filesystems to time too",
    )
    parser.epilog = "Run it where your training script is. Exits 1 if a job would fail."


def main(args: argparse.Namespace) -> int:
    checkup = check_machine(args.data_path)
    show(describe(checkup), as_json=args.json)
    return EXIT_FAILED if checkup.fatal_problems else 0
