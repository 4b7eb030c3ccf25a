"""What an idle watchdog costs, and how long `hotpath status` takes on a simulated hang.

python tools/benchmarks/watch.py [--seconds 30] [--ranks 4096]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.monitors.capture.captures import Captures
from megatron.hotpath.job.monitors.watchdog.watchdog import Watchdog
from megatron.hotpath.job.step import phases, threads

sys.path.append(str(Path(__file__).resolve().parents[2]))
from tests import pulses

STEP_SECONDS = 0.4
PARTS = [
    *[Phase.FORWARD, Phase.DATA, Phase.BACKWARD] * 2,
    Phase.GRAD_SYNC,
    Phase.GATE,
    Phase.OPTIMIZER,
]
DEPTH = 60  # frames, as inside a layer


def work(until: float, depth: int = DEPTH) -> None:
    while not depth and time.perf_counter() < until:
        pass
    if depth:
        work(until, depth - 1)


def step(seconds: float) -> None:
    for phase in PARTS:
        phases.run(phase, work, time.perf_counter() + seconds / len(PARTS), DEPTH * bool(seconds))


def empty_step_seconds() -> float:
    def timed() -> float:
        start = time.perf_counter()
        phases.run(Phase.ITERATION, step, 0)
        return time.perf_counter() - start

    return sorted(timed() for _ in range(2001))[1000]


def threads_cpu_seconds() -> float:
    ours = (t.ident for t in threading.enumerate() if threads.is_ours(t.name) and t.ident)
    return sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in ours if ident)


def idle(folder: Path, seconds: float) -> None:
    unwatched = empty_step_seconds()
    watchdog = Watchdog(folder, pulses.one(0, 1), lambda: None)
    phases.add(Captures(watchdog))
    watchdog.start()
    marking = empty_step_seconds() - unwatched
    # Lengthen the steps by degrees, or the first long one would count as a stall.
    for number in range(1, 16):
        phases.run(Phase.ITERATION, step, STEP_SECONDS * min(number / 4, 1))

    (sentinel,) = (p for p in psutil.process_iter(["cmdline"]) if f"[{os.getpid()}," in str(p.info))
    opened: list[Any] = []
    sys.addaudithook(lambda event, args: opened.append(args) if event == "open" else None)
    start, used = time.perf_counter(), threads_cpu_seconds()
    for _ in range(round(seconds / STEP_SECONDS)):
        phases.run(Phase.ITERATION, step, STEP_SECONDS)
    wall, used, calls = time.perf_counter() - start, threads_cpu_seconds() - used, len(opened)
    own = sentinel.memory_full_info().uss / 2**20
    watchdog.close()
    print(f"On the training thread: {1e6 * marking:.0f} us, {marking / STEP_SECONDS:.4%} of a step")
    print(f"Its own threads, with and without the GIL: {used / wall:.3%} of the time")
    print(f"The sentinel: {own:.0f} MiB of its own")
    print(f"Files opened: {calls} in {wall:.0f} s")


def status(folder: Path, ranks: int) -> None:
    faults: dict[str, Any] = {
        "asleep": {"waits": False},
        "silent": {"idle": 0, "time": time.time() - 60},
    }
    for name, culprit in faults.items():
        job = [
            pulses.one(rank, ranks, **culprit if rank == ranks // 3 else {})
            for rank in range(ranks)
        ]
        for each in job:  # as if all had just been written
            each.time += 4 * (each.rank != ranks // 3)
        pulses.write(folder, job)
        command = [sys.executable, "-m", "megatron.hotpath", "status", os.fspath(folder)]
        start = time.perf_counter()
        lines = subprocess.run(
            command, check=True, capture_output=True, text=True
        ).stdout.splitlines()
        seconds = time.perf_counter() - start
        print(f"status, {ranks} simulated ranks, one {name}: {seconds:.1f} s, {len(lines)} lines")
        print(f"  {lines[1][:80]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--ranks", type=int, default=4096)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        status(Path(scratch, "status"), options.ranks)
        idle(Path(scratch, "idle"), options.seconds)
