"""Step time, stock against patched, on the GPU that torch sees, or else on the CPU.

    make benchmark    # which simulates a GPU where there is none
    python tools/benchmarks/step.py [--rounds 3] [--cases eager graphs] [--models medium]

Megatron's flags may follow a `--`. turns.py has the method, and step_cases.py the jobs. The control
row compares two stock jobs: how far it is from 1 shows how far to trust the others.
"""

import argparse
import contextlib
import importlib.util
import itertools
import json
import os
import platform
import random
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import turns
from step_cases import BUSY, CASES, COMMON, MODELS, SAMPLES_A_RANK, VARIANTS, Case, Condition, Row

sys.path.append(str(turns.PROBE.parents[1]))
from tests import jobs, production, recipes
from tests.gpu_tests import gpu

STEPS_ALONE = 2

type Turn = tuple[Condition, list[str]]  # and the variants that run in it
type Times = dict[tuple[str, Condition], list[float]]  # a round's seconds a step, turn by turn


def schedule(rows: list[Row], cycles: int) -> list[Turn]:
    """Order the turns so that compared ones are adjacent, in an order that favours neither."""
    variants: dict[Condition, set[str]] = {}
    for row in rows:
        variants.setdefault(row.condition, set()).update({row.above, row.below} - {BUSY})
    shared = [(each, sorted(names)) for each, names in variants.items() if each.shared]
    return shared + [
        (condition, [variant])
        for _ in range(cycles)
        for condition, names in variants.items()
        for variant in random.sample(sorted(names), len(names))
        if not condition.shared
    ]


def _for_the_probe(condition: Condition, simulated: bool) -> turns.Turn:
    changes = {"nvtx": condition.nvtx, "file_delay_us": condition.file_delay_us}
    changes |= {"kernel_us": condition.kernel_us} if simulated else {}
    return turns.Turn(changes, condition.shared or STEPS_ALONE)


def one_round(
    flags: list[str], env: dict[str, str], case: Case, options: argparse.Namespace
) -> tuple[Times, dict[str, dict[str, Any]]]:
    order = schedule(case.rows, max(1, int(case.turns * options.turns)))
    with contextlib.ExitStack() as stack:
        running = {}
        for name in dict.fromkeys(name for _, names in order for name in names):
            own = [_for_the_probe(c, options.simulated) for c, names in order if name in names]
            command = [str(options.script.resolve()), *flags, *VARIANTS[name].split()]
            job = turns.Job(command, env, options.ranks, case.warm_up, own)
            running[name] = stack.enter_context(contextlib.closing(job))
        for job in running.values():
            job.wait_for_its_pause()
        for condition, names in order:
            for name in names:
                running[name].go_on({max(os.sched_getaffinity(0))} if condition.shared else None)
            for name in names:
                running[name].wait_for_its_pause()
        seen = {name: job.finish() for name, job in running.items()}

    times: Times = {}
    unread = {name: iter(seen[name]["turns"]) for name in seen}
    for condition, names in order:
        steps = [next(unread[name]) for name in names]
        if condition.shared:
            seconds = turns.cpu_seconds_side_by_side(steps)
        else:
            seconds = [statistics.mean(step["seconds"] for step in steps[0])]
        if options.simulated and names == ["patched"]:
            names = [*names, BUSY]
            seconds.append(statistics.mean(step["simgpu_busy_ns"] for step in steps[0]) / 1e9)
        for name, value in zip(names, seconds, strict=True):
            times.setdefault((name, condition), []).append(value)
    return times, seen


def _peaks(pair: tuple[str, str], rounds: list[Any], kind: str) -> str:
    """Return each job's highest over all rounds: an extra tensor may be alive only now and then."""
    names = [name for name in pair if name != BUSY]
    return " / ".join(f"{max(seen[n][kind] for _, seen in rounds) / 2**20:.0f}" for n in names)


def show(title: str, rows: list[Row], rounds: list[Any], simulated: bool) -> None:
    label = ", simulated" if simulated else ""
    print(f"\n{title}{label}\n")
    peaks = f"Peak MiB allocated{label} | Peak MiB reserved{label}"
    print(f"| | A / B | ms{label} | Ratio, with its 95% interval{label} | {peaks} |")
    print("|---" * 6 + "|")
    for row in rows:
        pair = row.above, row.below
        sides = [[times[name, row.condition] for times, _ in rounds] for name in pair]
        ms = " / ".join(f"{1000 * statistics.median(itertools.chain(*s)):.0f}" for s in sides)
        kernels = f", {row.condition.kernel_us} us kernels" if row.condition.kernel_us else ""
        cells = [f"{row.name}{kernels}", " / ".join(pair), ms, str(turns.ratio(*sides))]
        cells += [_peaks(pair, rounds, kind) for kind in ("peak_bytes", "peak_reserved_bytes")]
        print(f"| {' | '.join(cells)} |")

    print()
    for name, job in rounds[0][1].items():
        print(f"{name}{label}: {job['waits']} host waits a step")
    steps = (zip(*(job["losses"] for job in seen.values()), strict=False) for _, seen in rounds)
    same = all(len(set(losses)) == 1 for losses in itertools.chain(*steps))
    verdict = "not computed" if simulated else "identical" if same else "NOT identical"
    print(f"Losses: {verdict}", flush=True)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="each with new processes")
    parser.add_argument("--turns", type=int, default=4, help="for each row, in a round")
    parser.add_argument("--cases", nargs="+", choices=CASES, help="all that can run here")
    parser.add_argument("--models", nargs="+", choices=MODELS, help="medium, or small on a CPU")
    parser.add_argument("--layers", nargs="+", choices=gpu.LAYERS, help="the best that is there")
    parser.add_argument("--cores", nargs="+", default=[jobs.INSTALLED], help="others are fetched")
    parser.add_argument("--script", type=Path, default=jobs.SCRIPT)
    parser.add_argument("--json", type=Path, help="also write every run's figures here")
    parser.add_argument("flags", nargs="*", help="for Megatron, after --")
    options = parser.parse_args()
    if options.rounds < 2 or options.turns < 1:
        parser.error("an interval needs at least 2 rounds of 1 turn")
    return options


def _as_it_runs_here(case: Case, simulated: bool, **have: bool) -> Case:
    rows = [row for row in case.rows if all(have[need] for need in row.needs.split())]
    if not simulated:
        rows = [r._replace(condition=r.condition._replace(shared=0, kernel_us=0)) for r in rows]
    return case._replace(rows=rows, flags=f"{case.flags} {case.engine_flags * have['engine']}")


def _recipe_flags(scratch: Path, world: int) -> list[str]:
    words = recipes.torchrun_arguments(scratch, "train_8b.sh", GPUS_PER_NODE=str(world))
    (scratch / "python.txt").unlink()
    return [*words[words.index("--num-layers") :], "--log-interval", "100000"]


def main(scratch: Path) -> None:
    options = _parse()
    gpus = torch.cuda.device_count()
    hardware = torch.cuda.get_device_name() if gpus else f"{platform.machine()} CPU"
    options.simulated = simulated = hardware == "simulated GPU"
    options.ranks = 1 if simulated else min(gpus, 2) or 2
    world = int(os.environ.get("SIMGPU_WORLD_SIZE", options.ranks))
    kinds = gpu.LAYERS[: 2 if gpus and importlib.util.find_spec("transformer_engine") else 1]
    if gpus:  # it also sees the waits that torch does not report
        os.environ["LD_PRELOAD"] = gpu.preload_with_counter()
    print(f"{hardware}, {os.cpu_count()} cores, torch {torch.__version__}, ranks: {world}")

    results = {}
    for core, layers, model, name in itertools.product(
        options.cores,
        options.layers or kinds[-1:],
        options.models or ["medium" if gpus else "small"],
        options.cases or CASES,
    ):
        engine = layers == "engine"
        title = f"Core {core}, {'Transformer Engine' if engine else 'local layers'}, {name}"
        have = {"gpu": gpus > 0, "engine": engine, "peers": simulated and world > 1}
        case = _as_it_runs_here(CASES[name], simulated, **have)
        if layers not in kinds or not case.rows:
            print(f"\n{title}: left out here")
            continue
        alone = case.logs and simulated
        if name == "8b":
            flags = _recipe_flags(scratch, world)
        else:
            title += f", {model}"
            batch = f"--global-batch-size {SAMPLES_A_RANK * (1 if alone else world)}"
            flags = f"{COMMON} {MODELS[model]} {batch} {case.flags}".split()
        more = production.environment(scratch) if case.logs else {"first": []}
        flags += production.FLAGS if case.logs else []
        more["first"] += [] if engine else [gpu.without_libraries(scratch)]
        env = jobs.environment("cuda" if gpus else "cpu", core, **more)
        if alone:
            env.pop("SIMGPU_WORLD_SIZE", None)
        env["SIMGPU_KERNEL_US"] = str(case.rows[0].condition.kernel_us)  # a graph keeps its length
        rounds = []
        for number in range(1, options.rounds + 1):
            print(f"{title}: round {number} of {options.rounds}", file=sys.stderr, flush=True)
            rounds.append(one_round([*flags, *options.flags], env, case, options))
        show(title, case.rows, rounds, simulated)
        results[title] = [seen for _, seen in rounds]
    if options.json:
        options.json.write_text(json.dumps({"format": 3, "hardware": hardware, "runs": results}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
