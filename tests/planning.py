"""Runs `hotpath plan`, and the same job in full on the simulated GPU to compare with."""

import json
import os
import sys

from tests import jobs, simgpu, venvs

GIB = 2**30
MODEL = """
    --num-layers 8 --hidden-size 512 --num-attention-heads 8 --seq-length 1024
    --max-position-embeddings 1024 --position-embedding-type rope --bf16 --micro-batch-size 1
    --global-batch-size 32 --train-iters 3 --lr 1e-4 --eval-iters 0 --eval-interval 1000
    --num-workers 0 --disable-bias-linear --use-distributed-optimizer
""".split()
MOCK = ["--mock-data", "--tokenizer-type", "NullTokenizer", "--vocab-size", "8192"]
SMALL = [*MODEL, *MOCK]

_MEASURED = """
import torch
from megatron.hotpath import gpt
try:
    gpt.main()
finally:
    print("PEAK", torch.cuda.max_memory_allocated())
"""


def _environment(**more):
    return jobs.environment(None, HOTPATH_CACHE_DIR=simgpu.CACHE, **more)


def command(folder, options, *flags, env=None):
    words = [sys.executable, "-m", "megatron.hotpath", "plan", *options.split(), "--", *flags]
    env = _environment(TMPDIR=folder, **env or {})
    return venvs.run(*map(str, words), cwd=folder, env=env, check=False, timeout=600)


def plan(folder, options, *flags, code=0, env=None):
    done = command(folder, f"--json {options}", *flags, env=env)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


def simulate(folder, device, *words, check=True, prefix=()):
    """Run `python WORDS` on a simulated GPU with the options in `device`."""
    start = [*prefix, sys.executable, "-m", "megatron.hotpath.simgpu", "--engine", *device.split()]
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": jobs.free_port(), "RANK": 0}
    words = map(os.fspath, (*start, sys.executable, *map(str, words)))
    return venvs.run(*words, cwd=folder, env=_environment(**address), check=check, timeout=600)


def real_peak(folder, device, *flags):
    """Train the whole job, with all its microbatches, and return its allocated peak."""
    output = simulate(folder, device, "-c", _MEASURED, *flags).stdout
    return int(output.rpartition("PEAK ")[2].split()[0])
