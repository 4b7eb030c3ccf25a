"""What the step record adds to a step of 8 microbatches.

    python tools/benchmarks/record.py [--device cuda]

The step is empty: it only enters Megatron's phases and makes a data-parallel job's waits. It runs
with and without the recorder, in turns, and the difference is the record's cost.
For its share of a real step, run step.py with --cases watching.
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.formats.record import Start, file_name
from megatron.hotpath.job.monitors.record import waits
from megatron.hotpath.job.monitors.record.recorder import Recorder
from megatron.hotpath.job.step import phases
from megatron.hotpath.job.step.clock import DeviceClock, device_clock

MICROBATCHES, WAITS, STEPS, ROUNDS, TARGET_BYTES = 8, 4, 200, 7, 2000

collective = waits._as_wait(lambda work: None, rare=True)


def nothing() -> None:
    pass


def train_step() -> None:
    for _ in range(MICROBATCHES):
        phases.run(Phase.FORWARD, phases.run, Phase.DATA, nothing)
        phases.run(Phase.BACKWARD, nothing)
    for phase in (Phase.GRAD_SYNC, Phase.GATE, Phase.OPTIMIZER):
        phases.run(phase, nothing)
    for _ in range(WAITS):
        collective(None)


def iteration() -> None:
    phases.run(Phase.TRAIN_STEP, train_step)
    phases.run(Phase.LOGGING, nothing)


def measure() -> tuple[float, float]:
    """Return the CPU microseconds a step: the training thread's median, and other threads' mean."""
    own = []
    others = time.process_time_ns() - time.thread_time_ns()
    for phases.step in range(1, STEPS + 1):
        began = time.thread_time_ns()
        phases.run(Phase.ITERATION, iteration)
        own.append(time.thread_time_ns() - began)
        time.sleep(0.001)  # as in training, the writer wakes for each step
    others = time.process_time_ns() - time.thread_time_ns() - others
    return statistics.median(own) / 1000, others / STEPS / 1000


def measure_recording(clock: DeviceClock | None) -> tuple[float, float, float]:
    """Return what `measure` does with the recorder on, and the bytes in a line of the record."""
    with tempfile.TemporaryDirectory() as directory:
        start = Start(time=time.time(), first_step=1, rank=0, world_size=1)
        waits.recorder = recorder = Recorder(Path(directory), start, clock)
        phases.add(recorder)
        result = measure()
        phases.remove(recorder)
        waits.recorder = None
        recorder.close()
        _, *lines = Path(directory, file_name(0)).read_bytes().splitlines(keepends=True)
    if len(lines) != STEPS:
        raise SystemExit("the record lacks steps")
    return *result, len(with_long_times(lines[-1]))


def with_long_times(line: bytes) -> bytes:
    """Return an empty step's line with figures as long as those of a step of many seconds."""
    return re.sub(rb"(?<=[\[,])\d{1,7}(?=[,\]])", b"9999999", line)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    if parser.parse_args().device == "cuda":
        import torch

        torch.zeros(1, device="cuda")
    clock = device_clock()
    rounds = [(*measure(), *measure_recording(clock)) for _ in range(ROUNDS)]
    bare, idle, recorded, writer, size = map(statistics.median, zip(*rounds, strict=True))
    cost = recorded - bare
    print(f"phases alone                  {bare:7.1f} us a step")
    print(f"with the record               {recorded:7.1f} us ({recorded / bare:.1f} times)")
    print(f"record, on training's thread  {cost:7.1f} us")
    print(f"record, on its own thread     {writer - idle:7.1f} us")
    print(f"a line, with 7-digit figures  {size:7.0f} bytes")
    print(f"target, under {TARGET_BYTES} bytes: {'met' if size < TARGET_BYTES else 'MISSED'}")
    return 0 if size < TARGET_BYTES else 1


if __name__ == "__main__":
    sys.exit(main())
