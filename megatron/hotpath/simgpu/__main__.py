"""Run a command on a simulated GPU."""

import argparse
import dataclasses
import os
import subprocess
import sys
import tempfile

from megatron.hotpath.base.errors import HotpathError
from megatron.hotpath.simgpu.device import Device


def make_parser(program: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(program, description=__doc__)
    add = parser.add_argument
    add("--engine", action="store_true", help="with Transformer Engine")
    add("--ngc", action="store_true", help="with stand-ins for Apex and cuDNN's attention")
    add("--values", action="store_true", help="compute every result, on the CPU")
    add("--world-size", type=int, metavar="N", help="run alone, as one of N ranks")
    add("--rank", type=int, metavar="R", help="which of them (0)")
    add("--kernel-us", type=float, metavar="US", help="each kernel's time (0)")
    add("--memory-gib", type=float, metavar="GIB", help="the GPU's memory (179)")
    add("--capability", type=int, metavar="C", help="80 for an A100, 90 for an H100 (100)")
    add("command", nargs=argparse.REMAINDER)
    return parser


def run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    device = Device(**{f.name: getattr(options, f.name) for f in dataclasses.fields(Device)})
    if not options.command:
        parser.error("name a command")
    if device.values and (device.world_size or device.ngc):
        parser.error("--values goes with neither --world-size nor --ngc")
    if device.rank is not None and device.rank not in range(device.world_size or 0):
        parser.error("--rank must be below --world-size")
    try:
        with tempfile.TemporaryDirectory(prefix="simgpu-") as mail:
            return subprocess.call(options.command, env=os.environ | device.variables(mail))
    except (HotpathError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    _parser = make_parser("python -m megatron.hotpath.simgpu")
    sys.exit(run(_parser, _parser.parse_args()))
