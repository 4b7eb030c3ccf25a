"""Runs Megatron-LM's own unit tests stock and patched, and fails if any outcome differs.

    make test-upstream UPSTREAM=CHECKOUT [RANKS=2] [FILES="test_utils.py ..."]

The checkout's own Core is the one tested, and nothing is written there. Tests that need eight ranks
or a kernel that is not simulated fail alike in both runs.
"""

import argparse
import collections
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import jobs

# Below tests/unit_tests: those that reach code which we patch.
FILES = """
    test_utils.py test_optimizer.py test_local_multi_tensor_fns.py test_training.py
    optimizer/test_clip_grads.py dist_checkpointing/test_rerun_state_machine_ckpt.py
    training/test_train_step_schedule_plumbing.py tensor_parallel/test_random.py
    transformer/test_rope.py transformer/test_full_cuda_graph.py
    fusions/test_bias_dropout_fusion.py fusions/test_swiglu_fusion.py
    distributed/test_param_and_grad_buffer.py
""".split()
NOT_RUN = ("not run", "")


def outcomes(mode, checkout, files, ranks, folder):
    """Each test's outcome and message."""
    plugins = jobs.fetched("pytest-mock", "--no-deps", "pytest-mock")
    env = jobs.environment(
        "cuda",
        first=[checkout, Path(__file__).parent, plugins],
        UPSTREAM_MODE=mode,
        UPSTREAM_RESULTS=folder / mode,
        PYTHONDONTWRITEBYTECODE=1,
        HF_HUB_OFFLINE=1,
        CUDA_DEVICE_MAX_CONNECTIONS=1,
        CUDA_VISIBLE_DEVICES=",".join(map(str, range(ranks))),
    )
    # Both projects have a package `tests`. hotpath itself is found as installed.
    paths = [path for path in env["PYTHONPATH"].split(os.pathsep) if path != str(jobs.ROOT)]
    env["PYTHONPATH"] = os.pathsep.join(paths)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks]
    command += ["--master-addr", "127.0.0.1", "--master-port", jobs.free_port()]
    command += ["-m", "pytest", "-p", "outcomes", "-p", "no:cacheprovider", "-o", "addopts=", "-q"]
    command += ["--tb=short", "--timeout", 90, "--continue-on-collection-errors"]
    command += ["-k", "not straggler_detector"]  # which listens on a fixed port
    command += ["--rootdir", checkout, "--basetemp", folder / f"{mode}-tmp", *files]
    with (folder / f"{mode}.log").open("w") as log:
        subprocess.run(list(map(str, command)), cwd=folder, env=env, stdout=log, stderr=log)
    lines = (
        line for path in folder.glob(f"{mode}.*.jsonl") for line in path.read_text().splitlines()
    )
    return {test: tuple(rest) for test, *rest in map(json.loads, lines)}


def judge(stock, patched):
    """Prints what differs, and returns the exit code."""
    for mode, found in (("stock", stock), ("patched", patched)):
        print(f"{mode}: {dict(collections.Counter(outcome for outcome, _ in found.values()))}")
    pairs = {
        test: (stock.get(test, NOT_RUN), patched.get(test, NOT_RUN)) for test in stock | patched
    }
    differing = {test: pair for test, pair in pairs.items() if pair[0][0] != pair[1][0]}
    for test, (before, after) in sorted(differing.items()):
        print(f"{test}\n    stock: {before}\n    patched: {after}")
    if not any(outcome == "passed" for outcome, _ in stock.values()):
        print("No test passed on stock, so nothing was compared.")
        return 1
    print(f"{len(differing)} differ.")
    return int(bool(differing))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("files", nargs="*", help="below tests/unit_tests")
    parser.add_argument("--ranks", type=int, default=1)
    options = parser.parse_args()
    checkout = options.checkout.resolve()
    tests = checkout / "tests/unit_tests"
    files = [tests / name for name in options.files or FILES]
    if absent := [file for file in files if not file.exists()]:
        if options.files or absent == files:
            parser.error(f"there is no {absent[0]}; UPSTREAM must be a Megatron-LM checkout")
        print("Not in this checkout:", *(file.name for file in absent))
    files = [file for file in files if file not in absent]
    folder = Path(tempfile.mkdtemp(prefix="hotpath-upstream-"))
    print(f"Logs: {folder}", flush=True)
    return judge(
        *(outcomes(m, checkout, files, options.ranks, folder) for m in ("stock", "patched"))
    )


if __name__ == "__main__":
    sys.exit(main())
