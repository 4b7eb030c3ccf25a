"""Measures the time and memory of `hotpath report` on a generated record, at two sizes.

    python tools/benchmarks/report.py

The record is simulated: a pipelined GPU job with one straggler and a save every 500 steps, which
the report must find at the same cost in both. The larger size needs 7 GB of disk.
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
from msgspec.structs import replace

from megatron.hotpath.analysis.grids import Grid
from megatron.hotpath.analysis.model import pipeline
from megatron.hotpath.formats.phases import PHASES
from megatron.hotpath.formats.record import COUNTS, Counts, Passes, Start, Step, file_name
from megatron.hotpath.formats.schedule import Schedule

STRAGGLER, SLOWER = 5, 1.15
CAUSES = ("pipeline_bubble", "straggler", "checkpoint")
SCHEDULE = Schedule(stages=4, microbatches=8)
TARGET_SECONDS, TARGET_MB = 60, 1500  # for the larger size
SAVE_EVERY, SAVE_US = 500, 20_000_000
PASS_US, OPTIMIZER_US, TRANSFER_US = (39_000, 78_000), 21_000, 15_000
COUNTS_OF_A_STEP = Counts(8, 3, 4096, 12, 0, 0, 250, 0, 10_000, 120, 700_000, tokens=2**22)


def write_record(directory: Path, ranks: int, steps: int) -> int:
    """Write the simulated record, and return its size in bytes."""
    lanes, encoder = ranks // SCHEDULE.stages, msgspec.json.Encoder()
    first = Start(time=0, first_step=1, rank=0, world_size=ranks, counts=COUNTS)

    def lane_of(lane: int) -> tuple[Grid, Grid]:
        """Return one pipeline's passes, and when each of its stages finishes each step.

        The passes are by direction, microbatch, stage and step.
        """
        shape = 2, SCHEDULE.microbatches, SCHEDULE.stages, steps
        us = np.random.default_rng(lane).normal(1, 0.003, shape) * np.reshape(PASS_US, (2, 1, 1, 1))
        us[:, :, 0] *= SLOWER if lane == STRAGGLER else 1
        ends = {stage: end for (_, _, stage), end in pipeline.ends(SCHEDULE, us, 0.0)}
        return us, np.array([ends[stage] for stage in range(SCHEDULE.stages)])

    synced = np.max([lane_of(lane)[1][0] for lane in range(lanes)], axis=0) + TRANSFER_US
    for lane in range(lanes):
        us, done = lane_of(lane)
        for stage in range(SCHEDULE.stages):
            forward, backward = us[:, :, stage].sum(axis=1)
            waits = {
                "pipeline": done[stage] - forward - backward,
                "grad_sync": synced - done[stage],
            }
            saves = SAVE_US * (np.arange(1, steps + 1) % SAVE_EVERY == 0)
            spent = {
                "checkpoint": saves,
                "forward": forward,
                "backward": backward,
                "optimizer": OPTIMIZER_US,
                **waits,
            }
            columns = (
                np.array([np.broadcast_to(each.get(p, 0), steps) for p in PHASES]).clip(0).T
                for each in (spent, waits)
            )
            rows = (grid.astype(int).tolist() for grid in (*columns, *us[:, :, stage].mT))
            rank = stage * lanes + lane
            entries: list[Start | Step] = [
                replace(first, rank=rank, stage=stage, stages=SCHEDULE.stages)
            ]
            for step, (phases, waited, *passes) in enumerate(zip(*rows, strict=True), 1):
                there, back = (Passes(each, before_us=(0, *each[1:])) for each in passes)
                times, at = (phases, waited), 1.8e9 + step
                entries.append(Step(step, at, *times, COUNTS_OF_A_STEP, *times, there, back))
            (directory / file_name(rank)).write_bytes(encoder.encode_lines(entries))
    return sum(path.stat().st_size for path in directory.iterdir())


def run_report(directory: Path) -> tuple[float, ...]:
    """Return the whole command's seconds and peak megabytes, and then each finding's cost."""
    command = [sys.executable, "-m", "megatron.hotpath", "report", str(directory), "--json"]
    began = time.perf_counter()
    with subprocess.Popen(
        [*command, "--html", str(directory / "report.html")], stdout=subprocess.PIPE
    ) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - began
    found = {each["cause"]: each for each in json.loads(output)["findings"]}
    if found.keys() != set(CAUSES) or found["straggler"]["ranks"] != [STRAGGLER]:
        raise SystemExit(f"the report missed what was planted: {list(found.values())}")
    return seconds, usage.ru_maxrss * 1024 / 1e6, *(found[c]["ms_per_step"] for c in CAUSES)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=512)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--times", type=int, default=10, help="how much longer the second is")
    args = parser.parse_args()
    print(f"{'ranks':>6} {'steps':>6} {'input MB':>9} {'seconds':>8} {'peak MB':>8}", *CAUSES)
    results = []
    for steps in (args.steps, args.steps * args.times):
        with tempfile.TemporaryDirectory() as directory:
            size = write_record(Path(directory), args.ranks, steps)
            seconds, peak, *costs = run_report(Path(directory))
        cells = f"{args.ranks:6} {steps:6} {size / 1e6:9.0f} {seconds:8.2f} {peak:8.0f}"
        print(cells, *(f"{ms:.1f} ms" for ms in costs), flush=True)
        results.append(np.array([size, seconds, peak, *costs]))
    larger, longer, more, *costlier = results[1] / results[0]
    print(f"{larger:.1f} times the input: {longer:.1f} times the time, {more:.1f} times the memory")
    targets = {
        f"under {TARGET_SECONDS} s": seconds < TARGET_SECONDS,
        f"under {TARGET_MB} MB": peak < TARGET_MB,
        "no more than 1.2 times the memory": more <= 1.2,
        "the same costs, within 2%": np.allclose(costlier, 1, rtol=0.02),
    }
    for target, met in targets.items():
        print(f"target, {target}: {'met' if met else 'MISSED'}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
