"""The cost of single calls, stock against patched, taking turns in one process.

    python tools/benchmarks/calls.py

It measures the Megatron that it imports; put another release first on PYTHONPATH to measure that.
Tensors are on the CPU, so no figure includes a wait for a GPU.
"""

import contextlib
import logging
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from megatron import hotpath
from megatron.hotpath.base import cores
from megatron.hotpath.job.step import frames

ROUNDS = 15
CHECKS = 106  # values checked in a step of the 8B example: 8 losses and 98 buckets


def nvtx_pair() -> float:
    from megatron.core import utils

    push, pop = utils.nvtx_range_push, utils.nvtx_range_pop
    utils.configure_nvtx_profiling(True)
    start = time.perf_counter()
    for _ in range(2000):
        push(suffix="mlp")
        pop(suffix="mlp")
    seconds = time.perf_counter() - start
    utils.configure_nvtx_profiling(False)
    return seconds / 2000


def validate_result() -> float:
    """Time one check, with its share of the gate, where the deferred work is done."""
    from megatron.core import rerun_state_machine as rerun

    machine = rerun.RerunStateMachine(mode=rerun.RerunMode.VALIDATE_RESULTS)
    values = list(torch.rand(CHECKS).unbind())

    frames.gated_steps.add(f"{__name__}:step")  # like Megatron's, it has the gate before any update

    def step(values: list[Any]) -> float:
        machine.should_run_forward_backward(None)
        start = time.perf_counter()
        for value in values:
            machine.validate_result(result=value, rejection_func=torch.isnan, message="NaN")
            machine.validate_result(result=value, rejection_func=torch.isinf, message="Inf")
        machine.should_run_forward_backward(None)
        seconds = time.perf_counter() - start
        machine.should_checkpoint_and_exit()
        return seconds

    full, empty = (statistics.median(step(v) for _ in range(15)) for v in (values, []))
    return (full - empty) / (2 * CHECKS)


def measure(case: Callable[[], float], disable: str) -> float:
    os.environ["HOTPATH_DISABLE"] = disable
    hotpath.install()
    try:
        return case() * 1e6
    finally:
        hotpath.uninstall()


def main() -> None:
    os.environ["HOTPATH_DEVICE"] = "cpu"
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    hotpath.install()
    with contextlib.redirect_stdout(sys.stderr):
        version, _ = cores.imported()
    hotpath.uninstall()

    print(f"Megatron Core {version}, torch {torch.__version__}\n")
    print("| Call | Stock us | Patched us | Stock / patched |\n|---|---|---|---|")
    for name, case in (
        ("unnamed NVTX push and pop", nvtx_pair),
        ("validate_result", validate_result),
    ):
        pairs = [(measure(case, "all"), measure(case, "")) for _ in range(ROUNDS)]
        stock, patched = map(statistics.median, zip(*pairs, strict=True))
        ratios = sorted(before / after for before, after in pairs)
        spread = f"{statistics.median(ratios):.1f} ({ratios[0]:.1f} to {ratios[-1]:.1f})"
        print(f"| {name} | {stock:.2f} | {patched:.2f} | {spread} |")


if __name__ == "__main__":
    main()
