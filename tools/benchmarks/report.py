"""Time and memory of `hotpath report` on a generated record, at three sizes.

    python tools/benchmarks/report.py

The record is simulated: a GPU job of 2,000 steps with one straggler, which the report must find.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import numpy as np

from megatron.hotpath.formats.phases import PHASES
from megatron.hotpath.formats.record import Counts, Start, Step, file_name

STRAGGLER, LATE_US = 5, 80_000
TARGET_SECONDS, TARGET_MB = 10, 1000
# data, forward, backward, pipeline, grad_sync, gate, optimizer, logging, checkpoint, evaluation,
# gc, other
TYPICAL_US = np.array([900, 310_000, 620_000, 40_000, 15_000, 400, 21_000, 700, 0, 0, 300, 2_500])


def write_record(directory: Path, ranks: int, steps: int) -> int:
    """Returns its size in bytes."""
    random = np.random.default_rng(0)
    encoder = msgspec.json.Encoder()
    counts = Counts(8, 3, 4096, 12, 0, 0, 250, 0, 10_000, 120)
    for rank in range(ranks):
        spent = (TYPICAL_US * random.normal(1, 0.003, (steps, len(TYPICAL_US)))).astype(int)
        spent[:, 2 if rank == STRAGGLER else 4] += LATE_US
        start = Start(
            time=0, first_step=1, rank=rank, world_size=ranks, stage=rank * 4 // ranks, stages=4
        )
        entries: list[Start | Step] = [start]
        for step, row in enumerate(spent.tolist(), 1):
            phases = tuple(row)
            waiting = {"forward": 800, "pipeline": row[3], "grad_sync": row[4], "gate": row[5]}
            waits = tuple(waiting.get(name, 0) for name in PHASES)
            entries.append(Step(step, 1.8e9 + step, phases, waits, counts, phases, waits))
        (directory / file_name(rank)).write_bytes(encoder.encode_lines(entries))
    return sum(path.stat().st_size for path in directory.iterdir())


def run_report(directory: Path) -> tuple[float, float]:
    """Seconds and peak megabytes of the whole command, the page included."""
    command = [sys.executable, "-m", "megatron.hotpath", "report", str(directory), "--json"]
    began = time.perf_counter()
    with subprocess.Popen(
        [*command, "--html", str(directory / "report.html")], stdout=subprocess.PIPE
    ) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - began
    found = [(finding["cause"], finding["ranks"]) for finding in json.loads(output)["findings"]]
    if found != [("straggler", [STRAGGLER])]:
        raise SystemExit(f"the report missed the planted straggler: {found}")
    return seconds, usage.ru_maxrss * 1024 / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=512)
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    print(f"{'ranks':>6} {'steps':>6} {'input MB':>9} {'seconds':>8} {'peak MB':>8}")
    results = []
    for ranks, steps in [
        (args.ranks // 4, args.steps),
        (args.ranks, args.steps // 4),
        (args.ranks, args.steps),
    ]:
        with tempfile.TemporaryDirectory() as directory:
            size = write_record(Path(directory), ranks, steps)
            seconds, peak = run_report(Path(directory))
        print(f"{ranks:6} {steps:6} {size / 1e6:9.0f} {seconds:8.2f} {peak:8.0f}")
        results.append((seconds, peak))
    *quarters, (seconds, peak) = results
    for what, (small_seconds, small_peak) in zip(("ranks", "steps"), quarters, strict=True):
        print(
            f"4 times the {what}: {seconds / small_seconds:.1f} times the time, "
            f"{peak / small_peak:.1f} times the memory"
        )
    met = seconds < TARGET_SECONDS and peak < TARGET_MB
    print(f"target, under {TARGET_SECONDS} s and {TARGET_MB} MB: {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
