"""Run a command on the simulated GPU: python -m tests.simgpu [options] COMMAND..."""

import argparse
import os
import subprocess
import sys
import tempfile

from tests import simgpu
from tests.simgpu import engine


def _parse():
    parser = argparse.ArgumentParser("python -m tests.simgpu", description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--values", action="store_true", help="compute every result, on the CPU")
    mode.add_argument("--rank-0-of", type=int, metavar="N", help="pretend that N ranks run")
    parser.add_argument("--kernel-us", type=float, metavar="US", help="each kernel's time (0)")
    parser.add_argument("--memory-gib", type=float, metavar="GIB", help="the GPU's memory (179)")
    parser.add_argument("--engine", action="store_true", help="with Transformer Engine")
    parser.add_argument("--unless-real", action="store_true", help="use a real GPU if there is one")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.command:
        parser.error("name a command")
    return options


def _has_a_gpu():
    import torch

    return torch.cuda.device_count() > 0


def main():
    options = _parse()
    if options.unless_real and _has_a_gpu():
        return subprocess.call(options.command)
    if options.engine:
        os.environ["PYTHONPATH"] = simgpu.in_front("PYTHONPATH", engine.site())
    for name in ("values", "rank_0_of", "kernel_us", "memory_gib"):
        if value := getattr(options, name):
            os.environ[f"SIMGPU_{name.upper()}"] = str(+value)
    with tempfile.TemporaryDirectory(prefix="simgpu-") as mail:
        return subprocess.call(options.command, env=os.environ | simgpu.variables(mail))


if __name__ == "__main__":
    sys.exit(main())
