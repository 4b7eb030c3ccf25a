"""Count the waits for the GPU in the jobs that people really run, stock against patched.

    python -m tests.simgpu --unless-real --engine python tools/benchmarks/waits.py

The CUDA runtime counts them. Every job has the production flags of tests/production.py, and a tiny
model whose losses are computed and compared. A job that needs more GPUs than there are is left out.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import turns

sys.path.append(str(turns.PROBE.parents[1]))
from tests import comparing, jobs, production, sft, simgpu
from tests.gpu_tests import gpu, test_experts
from tests.gpu_tests.test_production import FLAGS, PRINTING, QUIET


class Job(NamedTuple):
    name: str
    flags: list[Any]
    ranks: int = 1
    layers: str = "engine"
    ours: Sequence[str] = ()  # flags for the patched job alone


_OPT_IN = ["--hotpath-enable", "pipeline-waits"]
_DEEPSEEK = [*test_experts.EXPERTS, *test_experts.DEEPSEEK, "--expert-model-parallel-size", 2]
_PACKED = ["--sft", "--position-embedding-type", "rope", "--micro-batch-size", 1]
JOBS = (
    Job("TP=2 and PP=2, with `pipeline-waits`", [*comparing.TP, *comparing.PP], 4, ours=_OPT_IN),
    Job("One rank, local layers", [], layers="local"),
    Job("CP=2", ["--context-parallel-size", 2], ranks=2),
    Job("Packed SFT, TP=2", [*_PACKED, *comparing.TP], ranks=2),
    Job(f"DeepSeek-style, EP=2: {test_experts.CALLS} calls of an expert layer", _DEEPSEEK, ranks=2),
)


def _over_ranks(ran: Any, step: int) -> str:
    counts = sorted({steps[step]["runtime_waits"] for steps in ran.steps})
    return " to ".join(map(str, dict.fromkeys((counts[0], counts[-1]))))


def cells(folder: Path, job: Job, core: str) -> list[str]:
    flags = [*FLAGS, *jobs.OVERLAP, *job.flags, "--log-interval", 4]
    env = production.environment(folder)
    if "--sft" in flags:
        flags = [*(flag for flag in flags if flag != "--mock-data"), *sft.flags(folder)]
        reading = sft.environment(folder)
        env |= reading | {"first": [*env["first"], *reading["first"]]}
    options = {"layers": job.layers, "ranks": job.ranks, "core_version": core, "env": env}
    stock, patched = gpu.stock_and_patched(folder, *flags, ours=job.ours, **options)
    same = jobs.numbers(patched) == jobs.numbers(stock)
    same = same and production.logged(patched) == production.logged(stock)
    counts = [_over_ranks(ran, step) for ran in (stock, patched) for step in (QUIET, PRINTING)]
    return [*counts, "identical" if same else "NOT identical"]


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", nargs="+", default=[jobs.INSTALLED], help="others are fetched")
    cores = parser.parse_args().cores
    os.environ["LD_PRELOAD"] = gpu.preload_with_counter()
    has_engine = importlib.util.find_spec("transformer_engine")
    label = ", simulated" if simgpu.active() else ""
    print(f"\nWaits in a step, with the production flags{label}\n")
    print("| Job | Core | Stock, quiet | printing | Patched, quiet | printing | Losses and logs |")
    print("|---" * 7 + "|")
    for number, job in enumerate(JOBS):
        for core in cores:
            fits = job.ranks <= torch.cuda.device_count() and (has_engine or job.layers == "local")
            found = cells(scratch / f"{number}-{core}", job, core) if fits else ["left out here"]
            print(f"| {job.name} | {core} | {' | '.join(found)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
