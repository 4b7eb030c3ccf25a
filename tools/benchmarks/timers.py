"""The host's cost of a timer's start and stop, and of a region, against stock Megatron's timer.

    python tools/benchmarks/timers.py

With a GPU it also measures the device path, on an idle device and on one with work queued.
"""

import argparse
import os
import timeit
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from megatron import hotpath
from megatron.hotpath.base.quiet import quietly

TARGET_US = 2.0
QUEUED_CYCLES = 2_000_000  # about a millisecond


def microseconds(action: Callable[[], None], number: int) -> float:
    """Return the best of many short rounds, which leaves out the machine's other work."""
    return min(timeit.repeat(action, number=number, repeat=30)) / number * 1e6


def start_and_stop(timers: Any, level: int | None = None) -> Callable[[], None]:
    def action() -> None:
        timers("timer", level).start()
        timers("timer").stop()

    return action


def in_region(region: Any) -> Callable[[], None]:
    def action() -> None:
        with region("region"):
            pass

    return action


def behind_queued_work(action: Callable[[], None]) -> float:
    def setup() -> None:
        torch.cuda.synchronize()
        torch.cuda._sleep(QUEUED_CYCLES)

    return min(timeit.repeat(action, setup, number=1, repeat=200)) * 1e6


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with quietly():
        from megatron.core.timers import Timers

    # Importing Megatron can start CUDA, and the host path is the one without.
    def on_host(action: Callable[[], None]) -> float:
        with mock.patch.object(torch.cuda, "_initialized", False):
            return microseconds(action, 5000)

    gpu = torch.cuda.is_available()
    stock_timer = start_and_stop(Timers(2, "max"), 2)
    with mock.patch.object(torch.cuda, "synchronize", lambda: None):
        stock = on_host(stock_timer)
    os.environ["HOTPATH_DEVICE"] = "cuda"  # no stand-ins
    hotpath.install()
    timer, region = start_and_stop(Timers(0, "max")), in_region(hotpath.region)

    ours = on_host(timer)
    verdict = "met" if ours < TARGET_US else "MISSED"
    print("host path, us for a start and a stop with both look-ups by name")
    print(f"  stock, its synchronize taken out {stock:8.2f}")
    print(f"  hotpath timer {ours:27.2f}  {ours / stock:.2f}x; under {TARGET_US}: {verdict}")
    print(f"  hotpath.region {on_host(region):26.2f}")
    if gpu:
        torch.zeros(1, device="cuda")
        print(f"device path on {torch.cuda.get_device_name()}, us: idle, and behind queued work")
        for name, action in {"stock": stock_timer, "timer": timer, "region": region}.items():
            print(f"  {name:<8}{microseconds(action, 200):10.2f}{behind_queued_work(action):10.2f}")


if __name__ == "__main__":
    main()
