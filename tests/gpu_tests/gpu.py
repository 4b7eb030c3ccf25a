"""Starts jobs on this machine's GPUs, real or simulated, with the runtime's waits counted."""

import concurrent.futures
import functools
import importlib.util
import os
import subprocess
from pathlib import Path

import pytest
import torch

from megatron.hotpath.job.patches.cpu import _GPU_LIBRARIES
from megatron.hotpath.simgpu import cache
from tests import comparing, forking, jobs, simgpu

STOCK, GATE, P2P = comparing.STOCK, comparing.GATE, comparing.P2P
LAYERS = ["local", "engine"]  # Megatron's own, and Transformer Engine's

_COUNTER = Path(__file__).with_name("count_waits.c")
_SETTINGS = {
    "CUDA_DEVICE_MAX_CONNECTIONS": 1,  # tensor parallelism insists on it before Blackwell
    # Two jobs can only be compared bit for bit if their kernels add in a fixed order.
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": 0,
    "TORCHINDUCTOR_DETERMINISTIC": 1,
}


def counter():
    def compile_(folder):
        command = ["cc", "-O2", "-shared", "-fPIC", _COUNTER, "-ldl", "-o", folder / "counter.so"]
        subprocess.run(command, check=True)

    return cache.built("counter", [_COUNTER.read_bytes()], compile_) / "counter.so"


def preload_with_counter():
    return f"{counter()} {os.environ.get('LD_PRELOAD', '')}".strip()


def need(layers="local", ranks=1):
    if layers == "engine" and not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")


def without_libraries(folder):
    """A folder that hides Transformer Engine and Apex, when it is first on the path."""
    hiding = Path(folder) / "hidden"
    hiding.mkdir(parents=True, exist_ok=True)
    for name in _GPU_LIBRARIES:
        (hiding / f"{name}.py").write_text(f"raise ModuleNotFoundError({name!r}, name={name!r})\n")
    return hiding


def run(folder, *flags, layers="local", ranks=1, values=True, env=None, **options):
    """As `jobs.run`. Without `values`, the simulated GPU computes nothing and keeps true time."""
    need(layers, ranks)
    env = _SETTINGS | (env or {})
    if layers == "local":
        env["first"] = [without_libraries(folder), *env.get("first", ())]
    if simgpu.active():
        env["SIMGPU_VALUES"] = int(values)
    may_fork = simgpu.active() and forking.leaves_cuda_usable()  # a real driver might not survive
    options["forked"] = may_fork and options.get("forked", not options.get("prefix"))
    job = jobs.run(folder, *flags, ranks=ranks, device="cuda", env=env, **options)
    assert ("Megatron's local layers are used" in job.output) == (layers == "local")
    return job


def probe(folder, *flags, **options):
    options.setdefault("plan", {2: {"count_waits": True, "file_delay_us": 0}})
    return jobs.probe(folder, *flags, run=run, **options)


def stock_and_patched(folder, *flags, ranks=1, stocks=(), ours=(), **options):
    need(options.get("layers", "local"), ranks)
    start = functools.partial(probe, ranks=ranks, **options)
    together = simgpu.active() and 2 * ranks <= len(os.sched_getaffinity(0))
    with concurrent.futures.ThreadPoolExecutor(2 if together else 1) as pool:
        stock = pool.submit(start, folder / "stock", *flags, *STOCK, *stocks)
        patched = pool.submit(start, folder / "patched", *flags, *ours)
        return stock.result(), patched.result()
