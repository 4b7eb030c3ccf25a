"""`hotpath doctor`: what a job started from this folder would find, and what would go wrong."""

import argparse
from pathlib import Path

from megatron.hotpath.base.errors import EXIT_FAILED
from megatron.hotpath.doctor import filesystems, problems
from megatron.hotpath.doctor.machine import examine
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
    data = filesystems.data_files(args.data_path)
    machine = examine()
    code = {"Megatron": machine.megatron.path, "torch": machine.libraries["torch"].path}
    places = [(name, Path(path, "__init__.py")) for name, path in code.items() if path]
    costs = [filesystems.measure(*place) for place in places + [("data", path) for path in data]]
    found = problems.find(machine, costs)
    show(describe(machine, costs, found, args.data_path), as_json=args.json)
    return EXIT_FAILED if any(problem.fatal for problem in found) else 0
