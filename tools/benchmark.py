"""Step time, stock against patched, in alternating runs. Uses a GPU where there is one.

    python tools/benchmark.py [--rounds 3] [--models small deep] [--json FILE]

In a round the runs are all alive, and take turns a few steps at a time: a machine's speed drifts by
more than the difference between them. Each cycles through four conditions: NVTX off and on, on the
local filesystem and on a simulated one that takes 200 us per metadata call. A round's ratio is that
of its median steps; the table gives the median of the rounds' ratios, and their range.
"""

import argparse
import contextlib
import itertools
import json
import os
import platform
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

TOOLS = Path(__file__).resolve().parent
COMMON = """
    --hidden-size 64 --num-attention-heads 4 --seq-length 64 --max-position-embeddings 64
    --micro-batch-size 2 --bf16 --ddp-bucket-size 10000 --use-distributed-optimizer
    --overlap-grad-reduce --overlap-param-gather --mock-data --tokenizer-type NullTokenizer
    --vocab-size 256 --lr 1e-4 --log-interval 100000 --eval-iters 0 --eval-interval 100000
    --num-workers 0
"""
MODELS = {"small": "--num-layers 2", "deep": "--num-layers 24"}
VARIANTS = {
    "stock": "--hotpath-disable all",
    "patched": "",
    "unchecked": "--hotpath-disable all --no-check-for-nan-in-loss-and-grad",
}
CONDITIONS = list(itertools.product((False, True), (0, 200)))  # NVTX, us per metadata call
WARM_UP = 5
MICROBATCHES = 2


def start(flags: str, folder: Path, options: argparse.Namespace) -> subprocess.Popen[bytes]:
    timed = range(WARM_UP + 1, WARM_UP + 1 + options.steps * len(CONDITIONS))
    plan: dict[int, dict[str, Any]] = {
        step: {"nvtx": nvtx, "file_delay_us": delay}
        for step, (nvtx, delay) in zip(timed, itertools.cycle(CONDITIONS))
    }
    plan[1] = {"turns": str(folder / "turns")}
    plan[timed.stop] = {"count_waits": True, "nvtx": False}  # last: counting slows the step
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"--nproc-per-node {options.ranks} --master-addr 127.0.0.1 --master-port {port}"
    flags += f" --train-iters {timed.stop + 2} --hotpath-device {options.device}"
    flags += f" --global-batch-size {2 * MICROBATCHES * options.ranks}"
    probe = [str(TOOLS / "step_probe.py"), str(folder), json.dumps(plan), str(options.script)]
    command = [sys.executable, "-m", "torch.distributed.run", *launch.split(), *probe]
    with open(folder / "log", "w") as log:
        env = os.environ | {"OMP_NUM_THREADS": "1"}
        return subprocess.Popen([*command, *flags.split()], env=env, stdout=log, stderr=log)


def _connections(server: socket.socket, job: subprocess.Popen[bytes], ranks: int) -> list[Any]:
    server.settimeout(1)
    found: list[socket.socket] = []
    while len(found) < ranks and job.poll() is None:
        with contextlib.suppress(TimeoutError):
            found.append(server.accept()[0])
    return found


def _paused(ranks: list[socket.socket]) -> bool:
    """Wait until the job's ranks pause. False if they ended instead."""
    answers = [rank.recv(1) for rank in ranks]
    return bool(answers) and all(answers)


def one_round(model: str, options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    with contextlib.ExitStack() as stack:
        jobs = {}
        for variant, flags in VARIANTS.items():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            server = socket.create_server(str(folder / "turns"), family=socket.AF_UNIX)
            job = start(f"{COMMON} {MODELS[model]} {flags}", folder, options)
            stack.callback(job.terminate)
            jobs[variant] = (folder, stack.enter_context(server), job)

        queue = [_connections(server, job, options.ranks) for _, server, job in jobs.values()]
        queue = [ranks for ranks in queue if _paused(ranks)]
        while queue:
            ranks = queue.pop(0)
            for rank in ranks:
                rank.send(b".")
            if _paused(ranks):
                queue.append(ranks)

        for folder, _, job in jobs.values():
            if job.wait():
                sys.exit(f"a run failed:\n{(folder / 'log').read_text()[-6000:]}")
        return {variant: figures(folder) for variant, (folder, _, _) in jobs.items()}


def figures(folder: Path) -> dict[str, Any]:
    ranks = [json.loads(path.read_text()) for path in sorted(folder.glob("probe-*"))]
    steps = ranks[0]["steps"]
    blocks = [steps[WARM_UP + i : -3 : len(CONDITIONS)] for i in range(len(CONDITIONS))]
    return {
        "ms": [1000 * statistics.median(s["seconds"] for s in block) for block in blocks],
        "file_calls": [statistics.median(s["file_calls"] for s in block) for block in blocks],
        "waits": sum(steps[-2]["waits"].values()),
        "peak_mb": max(rank["peak_bytes"] for rank in ranks) / 2**20,
        "losses": [s["loss"] for s in steps],
    }


def _spread(slow: list[dict[str, Any]], fast: list[dict[str, Any]], index: int) -> str:
    ratios = [a["ms"][index] / b["ms"][index] for a, b in zip(slow, fast, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def show(model: str, runs: dict[str, list[dict[str, Any]]]) -> None:
    stock, patched = runs["stock"], runs["patched"]
    print(f"\n{model}\n")
    print("| NVTX | Filesystem | Stock ms | Patched ms | Stock / patched | File calls a step |")
    print("|---|---|---|---|---|---|")
    for i, (nvtx, delay) in enumerate(CONDITIONS):
        before, after = (statistics.median(r["ms"][i] for r in side) for side in (stock, patched))
        print(
            f"| {'on' if nvtx else 'off'} | {f'{delay} us, simulated' if delay else 'local'} "
            f"| {before:.1f} | {after:.1f} | {_spread(stock, patched, i)} "
            f"| {stock[0]['file_calls'][i]:g} -> {patched[0]['file_calls'][i]:g} |"
        )
    print(f"\nHost waits a step: {stock[0]['waits']} -> {patched[0]['waits']}")
    print(f"Peak memory: {stock[0]['peak_mb']:.1f} -> {patched[0]['peak_mb']:.1f} MiB")
    print(f"Stock with its NaN checks off / patched: {_spread(runs['unchecked'], patched, 0)}")
    same = all(r["losses"] == stock[0]["losses"] for r in (*stock, *patched))
    print(f"Losses: {'identical' if same else 'NOT identical'} in all runs", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10, help="timed steps per condition and run")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--script", type=Path, default=TOOLS.parent / "pretrain_gpt.py")
    parser.add_argument("--json", type=Path, help="also write every run's figures here")
    options = parser.parse_args()
    gpus = torch.cuda.device_count()
    options.device, options.ranks = ("cuda", min(gpus, 2)) if gpus else ("cpu", 2)
    hardware = torch.cuda.get_device_name() if gpus else f"{platform.machine()} CPU"
    print(f"{hardware}, {os.cpu_count()} cores, torch {torch.__version__}, ranks: {options.ranks}")

    results = {}
    for model in options.models:
        runs: dict[str, list[dict[str, Any]]] = {variant: [] for variant in VARIANTS}
        for round_ in range(options.rounds):
            print(f"{model}, round {round_ + 1} of {options.rounds}", file=sys.stderr, flush=True)
            for variant, found in one_round(model, options).items():
                runs[variant].append(found)
        show(model, runs)
        results[model] = runs
    if options.json:
        options.json.write_text(json.dumps({"format": 1, "hardware": hardware, "runs": results}))


if __name__ == "__main__":
    main()
