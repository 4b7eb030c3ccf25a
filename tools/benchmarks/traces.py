"""Measures the speed and memory of `hotpath trace`, as a whole process.

python tools/benchmarks/traces.py versus TRACE --hta-python /path/to/venv/bin/python
python tools/benchmarks/traces.py scale --gigabytes 2
python tools/benchmarks/traces.py scale --nsight
"""

import argparse
import contextlib
import json
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from megatron.hotpath.formats.phases import Phase

# HolisticTraceAnalysis is timed from after its imports, which favours it.
HTA_SCRIPT = """
import json, sys, time
from hta.trace_analysis import TraceAnalysis
start = time.perf_counter()
TraceAnalysis(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False)
print(json.dumps(time.perf_counter() - start))
"""
LAYERS = 400  # in a generated step; each makes one `stat` call
LAYER_US = 1000


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_mb: float
    stdout: str


def run(*command: str | Path) -> Measurement:
    start = time.perf_counter()
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True)
        assert process.stdout is not None
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            errors.seek(0)
            sys.exit(f"{command[0]} failed:\n{errors.read().decode(errors='replace')}")
    return Measurement(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, stdout)


def hotpath(trace: Path) -> Measurement:
    return run(sys.executable, "-m", "megatron.hotpath", "trace", trace, "--json")


def versus(args: argparse.Namespace) -> bool:
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:  # HolisticTraceAnalysis reads a whole folder
        Path(folder, args.trace.name).symlink_to(args.trace.resolve())
        for _ in range(args.repeats):
            ours.append(hotpath(args.trace))
            theirs.append(run(args.hta_python, "-c", HTA_SCRIPT, folder))
    our_seconds = statistics.median(r.seconds for r in ours)
    their_seconds = statistics.median(float(r.stdout.splitlines()[-1]) for r in theirs)
    print(f"{args.trace.name}, median of {args.repeats}")
    print(f"hotpath trace, start to exit  {our_seconds:6.2f} s {ours[0].peak_mb:6.0f} MB")
    print(f"HTA load and breakdown alone  {their_seconds:6.2f} s {theirs[0].peak_mb:6.0f} MB")
    print(f"HTA, start to exit            {statistics.median(r.seconds for r in theirs):6.2f} s")
    print(f"{their_seconds / our_seconds:.1f} times as fast as HTA without its imports (target: 5)")
    return their_seconds >= 5 * our_seconds


def scale(args: argparse.Namespace) -> bool:
    rates = []
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        path = Path(folder, "export.sqlite" if args.nsight else "rank-0.json")
        for gigabytes in (args.gigabytes / 4, args.gigabytes):
            steps, events = (generate_export if args.nsight else generate)(path, gigabytes * 1e9)
            result = hotpath(path)
            calls = json.loads(result.stdout)["ranks"][-1]["file_calls"]
            if sum(call["count"] for call in calls) != steps * LAYERS:
                sys.exit("hotpath trace did not find every planted `stat` call")
            size = path.stat().st_size / 1e9
            rates.append(result.seconds / size)
            print(
                f"generated, {size:.2f} GB, {events:,} events: {result.seconds:.1f} s, "
                f"{rates[-1]:.1f} s per GB, {result.peak_mb:.0f} MB"
            )
    growth = rates[1] / rates[0]
    print(f"at 4 times the size, {growth:.2f} times the time per GB (target: under 1.25)")
    print(f"peak memory {result.peak_mb:.0f} MB (target: under 1000)")
    return growth < 1.25 and result.peak_mb < 1000


def generate(path: Path, size: float) -> tuple[int, int]:
    """Write a GPU job's trace with stacks, of about `size` bytes. Return its steps and events."""
    layer = layer_events()
    template = "".join(
        f'{{"ph": "X", "cat": "{category}", "name": "{name}", "pid": 1, "tid": {tid},\n'
        f' "ts": %d.125, "dur": {duration}.5,\n "args": {{{args}}}}},\n'
        for category, name, tid, _, duration, args in layer
    )
    offsets = [offset for _, _, _, offset, _, _ in layer]
    steps = 0
    with path.open("w") as file:
        file.write('{"distributedInfo": {"rank": 0}, "traceEvents": [\n')
        while file.tell() < size:
            begin = 7_000_000_000_000 + steps * LAYERS * LAYER_US
            for start in range(begin, begin + LAYERS * LAYER_US, LAYER_US):
                text = template % tuple([start + offset for offset in offsets])
                file.write(text.replace("@", str(start // LAYER_US % 10**7)))
            marker = {"ph": "X", "cat": "user_annotation", "name": f"ProfilerStep#{steps}"}
            where = {"pid": 1, "tid": 1, "ts": begin, "dur": LAYERS * LAYER_US}
            file.write(json.dumps(marker | where) + ",\n")
            steps += 1
        file.write('{"ph": "i", "name": "Record Window End"}]}\n')
    return steps, steps * (LAYERS * len(layer) + 1) + 1


def generate_export(path: Path, size: float) -> tuple[int, int]:
    """Write an Nsight export of two ranks, of about `size` bytes. Return its steps and events.

    Its rows are smaller than those that nsys writes.
    """
    names = ["cudaLaunchKernel_v7000", "sm90_xmma_gemm_bf16", "ncclDevKernel_AllReduce", "stat64"]
    # Each table has a row for every `i`, which is one of a layer's six operators on one rank.
    at, link, owner = (
        f"(1 + i / 2) * {LAYER_US * 1000 // 6}",
        "i / 2",
        "(1 << 48 | 1 + i % 2 << 24)",
    )
    host = f"{owner} + 1 AS globalTid"
    tables = {
        "CUPTI_ACTIVITY_KIND_RUNTIME": f"{at} AS start, {at} + 8000 AS end, {host}, "
        f"{link} AS correlationId, 0 AS nameId FROM ops",
        "CUPTI_ACTIVITY_KIND_KERNEL": f"{at} + 9000 AS start, {at} + 169000 AS end, "
        f"{owner} AS globalPid, {link} AS correlationId, 1 + ({link} % 6 = 5) AS demangledName, "
        "132 AS gridX, 384 AS blockX, 7 AS streamId FROM ops",
        "OSRT_API": f"{at} + 20000 AS start, {at} + 22000 AS end, {host}, 3 AS nameId "
        f"FROM ops WHERE {link} % 6 = 0",
        "NVTX_EVENTS": f"{at} AS start, {at} + {LAYERS * LAYER_US * 1000 - 9000} AS end, {host}, "
        f"59 AS eventType, '{Phase.ITERATION.value}' AS text "
        f"FROM ops WHERE {link} % {6 * LAYERS} = 0",
    }
    path.unlink(missing_ok=True)
    steps, per_step, at_once = 0, 2 * 6 * LAYERS, 50
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; CREATE TEMP TABLE ops (i);"
            "CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value)"
        )
        database.executemany("INSERT INTO StringIds VALUES (?, ?)", enumerate(names))
        for table, rows in tables.items():
            database.execute(f"CREATE TABLE {table} AS SELECT {rows}")
        database.executemany("INSERT INTO ops VALUES (?)", zip(range(at_once * per_step)))
        while path.stat().st_size < size:
            for table, rows in tables.items():
                database.execute(f"INSERT INTO {table} SELECT {rows}")
            database.execute("UPDATE ops SET i = i + ?", [at_once * per_step])
            steps += at_once
    return steps, steps * 2 * (13 * LAYERS + 1)


def layer_events() -> list[tuple[str, str, int, int, int, str]]:
    """Return the category, name, thread, offset, duration and arguments of one layer's events.

    `@` in the text stands for the layer's number.
    """
    events = []

    def frames(names: list[str], offset: int, duration: int) -> None:
        for depth, name in enumerate(names):
            ids = f'"Python parent id": @{depth}, "Python id": @{depth + 1}, "Ev Idx": @{depth}'
            events.append(("python_function", name, 1, offset + depth, duration - 2 * depth, ids))

    frames([f"megatron/core/transformer/block{i}.py(40): forward" for i in range(12)], 1, 990)
    for op in range(6):
        at, link = 20 + 120 * op, f'"correlation": @{op}, "External id": @{op}'
        method = "<built-in method matmul of Tensor object at 0x7f@>"
        frames([*(f"torch/nn/modules/m{i}.py(1743): _call_impl" for i in range(6)), method], at, 99)
        events.append(("cpu_op", "aten::mm", 1, at + 10, 60, f'"External id": @{op}'))
        events.append(("cuda_runtime", "cudaLaunchKernel", 1, at + 20, 8, link))
        kernel = "ncclDevKernel_AllReduce_Sum_bf16" if op == 5 else "sm90_xmma_gemm_bf16bf16"
        events.append(("kernel", kernel, 7, at + 30, 110, f'{link}, "grid": [132, 1, 1]'))
    events.append(("cuda_runtime", "cudaStreamSynchronize", 1, 730, 40, '"correlation": @9'))
    frames(
        ["hooks.py(9): hook", "linecache.py(52): checkcache", "<built-in function stat>"], 800, 40
    )
    return events


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes = parser.add_subparsers(required=True)
    mode = modes.add_parser("versus", help="beside HolisticTraceAnalysis, on a trace of yours")
    mode.add_argument("trace", type=Path)
    mode.add_argument("--hta-python", default=sys.executable, help="an interpreter that has it")
    mode.add_argument("--repeats", type=int, default=3)
    mode.set_defaults(measure=versus)
    mode = modes.add_parser("scale", help="on generated traces of two sizes")
    mode.add_argument("--gigabytes", type=float, default=2.0)
    mode.add_argument("--nsight", action="store_true", help="Nsight Systems exports")
    mode.add_argument("--scratch", type=Path, help="where to put them; they are deleted")
    mode.set_defaults(measure=scale)
    args = parser.parse_args()
    return 0 if args.measure(args) else 1


if __name__ == "__main__":
    sys.exit(main())
