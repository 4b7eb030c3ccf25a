"""Run a command on the simulated GPU, built into this checkout's `.cache/`."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from megatron.hotpath.simgpu import __main__ as command
from megatron.hotpath.simgpu.device import in_front

__all__ = ["CACHE", "active", "in_front"]

CACHE = os.environ["HOTPATH_CACHE_DIR"] = str(Path(__file__).resolve().parents[1] / ".cache")


def active():
    return "SIMGPU_MAIL" in os.environ


def _has_a_gpu():
    import torch

    return torch.cuda.device_count() > 0


def main():
    parser = command.make_parser("python -m tests.simgpu")
    parser.add_argument("--unless-real", action="store_true", help="use a real GPU if there is one")
    parser.add_argument("--rank-0-of", dest="world_size", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.unless_real and options.command and _has_a_gpu():
        return subprocess.call(options.command)
    return command.run(parser, options)


if __name__ == "__main__":
    sys.exit(main())
