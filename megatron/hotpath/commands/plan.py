"""hotpath plan -- FLAGS: say whether a job will fit its GPUs, on a machine that has none."""

import argparse
import importlib.util
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path

from megatron.hotpath.base import settings
from megatron.hotpath.base.errors import EXIT_CHECK_FAILED, HotpathError, UsageError
from megatron.hotpath.base.signals import exit_on_sigterm
from megatron.hotpath.base.text import printable
from megatron.hotpath.base.workers import worker_count
from megatron.hotpath.planner import gpus
from megatron.hotpath.planner.messages import Request
from megatron.hotpath.reports import show
from megatron.hotpath.reports.views.plan import describe

_MOST_GPUS = 2**17
_GPUS_PER_NODE = 8
_IMBALANCE = 2.0
_MOST_JOBS = 8  # a login node is shared


def _number[T: (int, float)](kind: type[T], least: float, most: float) -> Callable[[str], T]:
    def parse(text: str) -> T:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least:g} to {most:g}: {text!r}")
        return value

    parse.__name__ = kind.__name__  # for argparse's message
    return parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --gpus N [options] -- <Megatron flags>"
    parser.epilog = f"Exits with {EXIT_CHECK_FAILED} if nothing fits."
    add = parser.add_argument
    add("flags", metavar="FLAGS", nargs=argparse.REMAINDER, help="the job's, after --")
    add("--gpus", type=_number(int, 1, _MOST_GPUS), required=True, metavar="N", help="in all")
    add(
        "--gpu",
        type=str.lower,
        choices=gpus.GPUS,
        default=gpus.DEFAULT,
        help="their kind (default: %(default)s)",
    )
    add(
        "--memory-gib",
        type=_number(float, 0.01, 4096),
        metavar="G",
        help="each one's memory, if it is not that of --gpu",
    )
    add("--script", type=Path, metavar="PATH", help="the job's script (default: ours)")
    add("--search", action="store_true", help="also find layouts that fit, at the same batch")
    add(
        "--layouts",
        type=_number(int, 1, 100),
        default=3,
        metavar="N",
        help="how many the search should find (default: %(default)s)",
    )
    add(
        "--gpus-per-node",
        type=_number(int, 1, _MOST_GPUS),
        default=_GPUS_PER_NODE,
        metavar="N",
        help="GPUs that share NVLink, for the search (default: %(default)s)",
    )
    add(
        "--imbalance",
        type=_number(float, 1, 1024),
        default=_IMBALANCE,
        metavar="X",
        help="it must still fit if a rank's experts get X times their share (default: %(default)s)",
    )
    add(
        "--allowance-gib",
        type=_number(float, 0, 4096),
        metavar="G",
        help="memory for the CUDA context and NCCL (default: by the job's communicators)",
    )
    add("--every-stage", action="store_true", help="also run stages that are like an earlier one")
    add(
        "--jobs",
        type=_number(int, 1, 1024),
        default=worker_count(_MOST_JOBS),
        metavar="N",
        help=f"dry runs at once (default: one for each core, up to {_MOST_JOBS})",
    )
    add(
        "--timeout",
        type=_number(float, 1, 86400),
        default=900,
        metavar="SECONDS",
        help="for each dry run (default: %(default)s)",
    )


def main(args: argparse.Namespace) -> int:
    given = args.flags[1:] if args.flags[:1] == ["--"] else args.flags
    _check(args, given)
    from megatron.hotpath.planner import dry_runs, search, stages

    script = args.script and os.path.realpath(args.script)
    job = stages.Job(
        Request(script, given, args.imbalance, by_module=True),
        gpus=args.gpus,
        gpu=args.gpu,
        memory_bytes=math.floor((args.memory_gib or gpus.GPUS[args.gpu].memory_gib) * gpus.GIB),
        allowance_bytes=None if args.allowance_gib is None else int(args.allowance_gib * gpus.GIB),
        every_stage=args.every_stage,
    )
    with (
        exit_on_sigterm(),
        dry_runs.runner(os.environ, args.jobs, args.timeout) as runner,
    ):
        _print_progress("running the job on a simulated GPU")
        planned = stages.plan(job, runner, _print_progress)
        result = planned.plan
        if args.search:
            _print_progress(f"as it is, the job {'fits' if result.fits else 'does not fit'}")
            options = {"wanted": args.layouts, "gpus_per_node": args.gpus_per_node}
            result = search.search(job, planned, runner, progress=_print_progress, **options)
    show(describe(result, _own_words(args), given), as_json=args.json)
    return 0 if result.fits or result.layouts_that_fit else EXIT_CHECK_FAILED


def _check(args: argparse.Namespace, flags: list[str]) -> None:
    if not flags:
        raise UsageError("give the job's Megatron flags after --, as in: -- --num-layers 32 ...")
    if not flags[0].startswith("--"):
        raise UsageError(
            f"expected one of Megatron's flags after --, and got {flags[0]!r}. Leave out the "
            "launcher, and name a script with --script"
        )
    settings.parse(flags, os.environ)
    if args.script and not args.script.is_file():
        raise UsageError(f"there is no script at {str(args.script)!r}")
    if importlib.util.find_spec("megatron.hotpath.simgpu") is None:
        raise HotpathError("a vendored tree has no simulated GPU. Install hotpath with pip to plan")


def _own_words(args: argparse.Namespace) -> list[str]:
    """Return the options that describe the job's hardware and script, for the next command."""
    words = ["--gpus", str(args.gpus), "--gpu", args.gpu]
    defaults = {"imbalance": _IMBALANCE, "gpus_per_node": _GPUS_PER_NODE}
    for name in ("memory_gib", "allowance_gib", *defaults, "script"):
        if (value := getattr(args, name)) != defaults.get(name):
            words += [f"--{name.replace('_', '-')}", str(value).removesuffix(".0")]
    return words


def _print_progress(text: str) -> None:
    print(printable(f"hotpath plan: {text}"), file=sys.stderr, flush=True)
