"""hotpath verify -- COMMAND: prove that the patches leave a job's own numbers as they were."""

import argparse
import sys
from pathlib import Path

from megatron.hotpath.base.errors import EXIT_CHECK_FAILED, UsageError
from megatron.hotpath.formats.verification import Request
from megatron.hotpath.reports import show
from megatron.hotpath.reports.views.verify import describe
from megatron.hotpath.verify import scratch
from megatron.hotpath.verify.launch import Launcher
from megatron.hotpath.verify.verdict import verify

_QUEUEING = ("sbatch", "qsub", "bsub")
_MOST_STEPS = 100_000  # each step's numbers stay on the GPU until the end


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND..."
    parser.epilog = f"Exits with {EXIT_CHECK_FAILED} unless the verdict is `same`."
    parser.add_argument(
        "command",
        metavar="COMMAND",
        nargs=argparse.REMAINDER,
        help="your own launch command, such as torchrun ... pretrain_gpt.py <flags>",
    )
    parser.add_argument(
        "--steps", type=int, default=20, metavar="N", help="steps in each run (default: 20)"
    )
    parser.add_argument(
        "--scratch",
        type=Path,
        default=Path(),
        metavar="DIR",
        help="where to make a temporary folder. Every rank must see it (default: the current one)",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=900,
        metavar="SECONDS",
        help="end a run that makes no progress for this long, in start-up too (default: 900)",
    )
    parser.add_argument(
        "--no-deterministic",
        dest="deterministic",
        action="store_false",
        help="leave the choice of kernels as the command has it",
    )


def main(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    _check(args, command)
    with scratch.folder_in(args.scratch, command) as folder:
        launcher = Launcher(command, folder, args.timeout, _print_progress)
        result = verify(launcher, Request(steps=args.steps, deterministic=args.deterministic))
    show(describe(result, launcher.launches), as_json=args.json)
    return 0 if result.verdict == "same" else EXIT_CHECK_FAILED


def _check(args: argparse.Namespace, command: list[str]) -> None:
    if not command:
        raise UsageError("give your launch command after --, as in: hotpath verify -- torchrun ...")
    if "=" in command[0].partition("/")[0]:
        raise UsageError("set variables before `hotpath verify`, or begin the command with `env`")
    if (program := Path(command[0]).name) in _QUEUEING:
        raise UsageError(
            f"{program} only queues a job, which verify could neither watch nor end. In the batch "
            "script, put `hotpath verify --` before the srun or mpirun line"
        )
    if not 1 <= args.steps <= _MOST_STEPS:
        raise UsageError(f"--steps must be from 1 to {_MOST_STEPS:,}")
    if not args.timeout > 0:
        raise UsageError("--timeout must be above 0")


def _print_progress(text: str) -> None:
    print(f"hotpath verify: {text}", file=sys.stderr, flush=True)
