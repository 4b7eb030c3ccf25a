"""The `hotpath` command.

A verb is a module here with `add_arguments(parser)` and `main(args) -> int`. Only the chosen
verb is imported, so that `hotpath trace` does not wait for torch to load.
"""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Callable, Sequence

from megatron.hotpath import __version__
from megatron.hotpath.base.errors import EXIT_FAILED, HotpathError
from megatron.hotpath.base.text import printable

VERBS = {
    "patches": "list the patches and what each does to the installed Megatron",
    "plan": "say whether a job will fit its GPUs, with no GPU, and find a layout that does",
    "verify": "run your job stock and patched for a few steps, and compare every bit",
    "report": "say why a recorded run's steps are slow",
    "status": "say whether a job is running, and which rank has hung or crashed it",
    "capture": "ask a running job for its stacks, an audit, a profile, or its time or memory",
    "compare": "show what changed between two runs or traces",
    "trace": "answer questions about PyTorch profiler traces and Nsight Systems exports",
    "storage": "measure whether storage can feed the GPUs, past the page cache",
    "vendor": "write a Megatron tree with hotpath switched on, or patch your own",
    "doctor": "check this machine's Megatron, torch, GPUs and filesystems",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="hotpath", description="Megatron-LM with nothing hidden in the training step."
    )
    parser.add_argument("--version", action="version", version=f"hotpath {__version__}")
    verbs = parser.add_subparsers(dest="verb", metavar="VERB", required=True)
    for verb, summary in VERBS.items():
        subparser = verbs.add_parser(verb, help=summary, description=summary)
        if argv[:1] == [verb]:
            module = importlib.import_module(f"{__name__}.{verb}")
            module.add_arguments(subparser)
            subparser.add_argument("--json", action="store_true", help="print JSON alone")
            subparser.set_defaults(run=module.main)
    args = parser.parse_args(argv)
    return run_command(f"hotpath {args.verb}", lambda: args.run(args))


def run_command(program: str, command: Callable[[], int]) -> int:
    """Call `command` and return its exit code. An expected error is printed on stderr."""
    try:
        code = command()
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        # A reader such as `head` has closed stdout. Python would fail again in flushing it at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (HotpathError, OSError) as error:
        print(printable(f"{program}: {error}"), file=sys.stderr)
        return error.exit_code if isinstance(error, HotpathError) else EXIT_FAILED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
