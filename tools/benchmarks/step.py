"""Step time, stock against patched, on the GPU that torch sees, or else on the CPU.

    make benchmark    # which simulates a GPU where there is none
    python tools/benchmarks/step.py [--rounds 8] [--turns 6] [--models medium] [--json FILE]

Megatron's flags may follow a `--`. turns.py has the method. The control row compares two stock
jobs: how far it is from 1 shows how far to trust the others.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import platform
import random
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
import turns

COMMON = """
    --bf16 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
    --mock-data --tokenizer-type NullTokenizer --num-workers 0 --lr 1e-4 --train-iters 10000
    --log-interval 100000 --eval-iters 0 --eval-interval 100000
"""
_NARROW = """
    --hidden-size 64 --num-attention-heads 4 --seq-length 64 --max-position-embeddings 64
    --vocab-size 256 --ddp-bucket-size 10000
"""
MODELS = {
    "small": f"--num-layers 2 {_NARROW}",
    "deep": f"--num-layers 24 {_NARROW}",
    "medium": """
        --num-layers 24 --hidden-size 1024 --num-attention-heads 16 --seq-length 512
        --max-position-embeddings 512 --vocab-size 32768 --position-embedding-type rope
        --no-create-attention-mask-in-dataloader
    """,
}
MICRO_BATCH, MICROBATCHES = 2, 2
VARIANTS = {
    "stock": "--hotpath-disable all",
    "stock again": "--hotpath-disable all",
    "stock, NaN checks off": "--hotpath-disable all --no-check-for-nan-in-loss-and-grad",
    "patched": "",
}


class Condition(NamedTuple):
    nvtx: bool = False
    file_delay_us: int = 0
    kernel_us: int = 0  # on the simulated GPU, where 0 leaves the host as the limit


class Row(NamedTuple):
    name: str
    condition: Condition
    above: str = "stock"
    below: str = "patched"


ROWS = [
    Row("Control", Condition(), below="stock again"),
    Row("NVTX off", Condition()),
    Row("NVTX off", Condition(), above="stock, NaN checks off"),
    Row("NVTX off, 150 us kernels", Condition(kernel_us=150)),
    Row("NVTX on", Condition(nvtx=True)),
    Row("NVTX on, simulated 200 us filesystem", Condition(nvtx=True, file_delay_us=200)),
]

type Seen = dict[str, dict[str, Any]]  # one round's figures, by variant


def schedule(rows: list[Row], cycles: int) -> list[tuple[str, Condition]]:
    """Turns that are compared come next to each other, in an order that favours neither."""
    variants: dict[Condition, set[str]] = {}
    for row in rows:
        variants.setdefault(row.condition, set()).update((row.above, row.below))
    return [
        (variant, condition)
        for _ in range(cycles)
        for condition, names in variants.items()
        for variant in random.sample(sorted(names), len(names))
    ]


def one_round(flags: list[str], rows: list[Row], options: argparse.Namespace) -> Seen:
    order = schedule(rows, options.turns)
    conditions = {name: [c for variant, c in order if variant == name] for name in VARIANTS}
    with contextlib.ExitStack() as stack:
        jobs = {}
        for name, own in conditions.items():
            changes = [condition._asdict() for condition in own]
            if not options.simulated:
                changes = [{k: v for k, v in c.items() if k != "kernel_us"} for c in changes]
            command = [str(options.script.resolve()), *flags, *VARIANTS[name].split()]
            job = turns.Job(command, options.ranks, changes)
            jobs[name] = stack.enter_context(contextlib.closing(job))
        for job in jobs.values():
            job.wait_for_its_pause()
        for name, _ in order:
            jobs[name].go_on()
            jobs[name].wait_for_its_pause()
        return {name: job.finish() | {"conditions": conditions[name]} for name, job in jobs.items()}


def per_turn(rounds: list[Seen], variant: str, condition: Condition, key: str) -> list[list[float]]:
    return [
        [
            statistics.mean(step[key] for step in steps)
            for steps, its in zip(seen[variant]["turns"], seen[variant]["conditions"], strict=True)
            if its == condition
        ]
        for seen in rounds
    ]


def show(title: str, rows: list[Row], rounds: list[Seen], simulated: bool) -> None:
    def medians(row: Row, key: str) -> list[float]:
        sides = (per_turn(rounds, name, row.condition, key) for name in (row.above, row.below))
        return [statistics.median(value for values in side for value in values) for side in sides]

    label = ", simulated" if simulated else ""
    print(f"\n{title}{label}\n")
    print(f"| | A / B | ms{label} | Ratio, with its 95% interval{label} | File calls a step |")
    print("|---|---|---|---|---|")
    for row in rows:
        sides = (per_turn(rounds, n, row.condition, "seconds") for n in (row.above, row.below))
        ms = " / ".join(f"{1000 * seconds:.0f}" for seconds in medians(row, "seconds"))
        calls = " / ".join(f"{count:g}" for count in medians(row, "file_calls"))
        print(
            f"| {row.name} | {row.above} / {row.below} | {ms} | {turns.ratio(*sides)} | {calls} |"
        )

    stock, patched = rounds[0]["stock"], rounds[0]["patched"]
    print(f"\nHost waits a step{label}: {stock['waits']} -> {patched['waits']}")
    peaks = " -> ".join(f"{side['peak_bytes'] / 2**20:.0f}" for side in (stock, patched))
    print(f"Peak memory{label}: {peaks} MiB")
    pairs = (zip(r["stock"]["losses"], r["patched"]["losses"], strict=False) for r in rounds)
    same = "identical" if all(a == b for pair in pairs for a, b in pair) else "NOT identical"
    print(f"Losses: {'not computed' if simulated else same}", flush=True)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8, help="each with new processes")
    parser.add_argument("--turns", type=int, default=6, help="for each row, in a round")
    parser.add_argument("--models", nargs="+", choices=MODELS, help="medium, or small on a CPU")
    parser.add_argument("--script", type=Path, default=turns.PROBE.parents[1] / "pretrain_gpt.py")
    parser.add_argument("--json", type=Path, help="also write every run's figures here")
    parser.add_argument("flags", nargs="*", help="for Megatron, after --")
    options = parser.parse_args()
    if options.rounds < 2 or options.turns < 1:
        parser.error("an interval needs at least 2 rounds of 1 turn")
    return options


def main() -> None:
    options = _parse()
    gpus = torch.cuda.device_count()
    hardware = torch.cuda.get_device_name() if gpus else f"{platform.machine()} CPU"
    options.simulated = hardware == "simulated GPU"
    options.ranks = 1 if options.simulated else min(gpus, 2) or 2
    world = int(os.environ.get("SIMGPU_RANK_0_OF", options.ranks))
    engine = gpus and importlib.util.find_spec("transformer_engine")
    print(f"{hardware}, {os.cpu_count()} cores, torch {torch.__version__}, ranks: {world}")

    rows = [row for row in ROWS if options.simulated or not row.condition.kernel_us]
    results: dict[str, list[Seen]] = {}
    for model in options.models or ["medium" if gpus else "small"]:
        flags = f"""
            {COMMON} {MODELS[model]} --hotpath-device {"cuda" if gpus else "cpu"}
            --micro-batch-size {MICRO_BATCH}
            --global-batch-size {MICRO_BATCH * MICROBATCHES * world}
        """.split()
        rounds = results[model] = []
        for number in range(1, options.rounds + 1):
            print(f"{model}, round {number} of {options.rounds}", file=sys.stderr, flush=True)
            rounds.append(one_round([*flags, *options.flags], rows, options))
        layers = "Transformer Engine" if engine else "local layers"
        show(f"{model}, {layers}", rows, rounds, options.simulated)
    if options.json:
        options.json.write_text(json.dumps({"format": 2, "hardware": hardware, "runs": results}))


if __name__ == "__main__":
    main()
