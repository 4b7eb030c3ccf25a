"""Checkpoints across patched and stock runs, and what those runs give NVTX and TensorBoard."""

import collections
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from megatron.hotpath.formats.phases import Phase
from tests import jobs
from tests.comparing import STOCK
from tests.printed import scalars

FLAGS = [*jobs.SMALL, "--log-interval", 4, "--tensorboard-dir", "tb", "--eval-iters", 1]
FLAGS += ["--eval-interval", 4, "--nvtx-ranges", "--exit-duration-in-mins", 60]
SAVE = ["--save", "saved", "--save-interval", 3]
STEP = "megatron.training.training.train_step"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("resume")
    env = {}
    if shutil.which("cc"):
        source = Path(__file__).with_name("nvtx_tool.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", root / "tool.so", source], check=True)
        env["NVTX_INJECTION64_PATH"] = root / "tool.so"

    def run(name, *flags):
        return jobs.probe(root / name, *FLAGS, *flags, env=env)

    def resume(saver):
        return "--load", root / saver / "saved", "--ckpt-step", 3

    window = ["--profile", "--profile-step-start", 1, "--profile-step-end", 5, "--profile-ranks", 1]
    return {
        "patched": run("patched", *SAVE),
        "stock": run("stock", *SAVE, *STOCK),
        "patched from stock": run("from-stock", *resume("stock"), *window),
        "stock from patched": run("from-patched", *resume("patched"), *STOCK),
    }


@pytest.mark.parametrize("name", ["patched from stock", "stock from patched"])
def test_a_resumed_run_continues_the_unbroken_one(runs, name):
    unbroken = jobs.numbers(runs["stock"])
    assert jobs.numbers(runs["patched"]) == unbroken
    assert jobs.numbers(runs[name]) == [steps[3:] for steps in unbroken]


def test_checkpoints_hold_the_same_tensors_and_arguments(runs):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    def contents(job):
        saved = job.folder / "saved" / "iter_0000006"
        dcp_to_torch_save(saved, job.folder / "whole.pt")
        return torch.load(job.folder / "whole.pt", weights_only=False), saved

    (ours, folder), (theirs, their_folder) = contents(runs["patched"]), contents(runs["stock"])
    assert ours.keys() == theirs.keys()
    # Megatron pads the optimizer's buffers with uninitialised memory; the resumes cover those.
    tensors = [key for key, value in theirs.items() if torch.is_tensor(value) and "gbuf" not in key]
    assert len(tensors) > 10 and all(torch.equal(ours[key], theirs[key]) for key in tensors)

    from megatron.core.dist_checkpointing import load_common_state_dict

    args, their_args = (
        vars(load_common_state_dict(str(f))["args"]) for f in (folder, their_folder)
    )
    assert {k: repr(v) for k, v in args.items()} == {k: repr(v) for k, v in their_args.items()}


def test_tensorboard_gets_the_last_step_before_a_crash(tmp_path):
    script = [Path(__file__).with_name("own_script.py")]
    options = {"ranks": 1, "forked": True, "check": False, "env": {"CRASH_IN_STEP": 4}}
    job = jobs.run(tmp_path, *FLAGS, script=("-m", "megatron.hotpath.run", *script), **options)
    assert job.codes == [1] and "MemoryError" in job.output
    assert [step for step, _ in scalars(job)["lm loss"]] == [1, 2, 3]


def test_tensorboard_gets_every_value_under_its_step(runs):
    ours, theirs = scalars(runs["patched"]), scalars(runs["stock"])
    assert [step for step, _ in ours["lm loss"]] == [1, 2, 3, 4, 5, 6]
    assert {"grad-norm", "learning-rate", "lm loss validation"} < theirs.keys()
    assert ours == theirs


def test_the_run_says_what_it_imported_and_what_ran(runs):
    first, second = runs["patched"].outputs
    assert first.count("local layers are used") == 1 and "[hotpath]" not in second
    assert "Megatron Core 0." in first and re.search(r"patches: \d\d applied", first)
    ours = re.findall(r"(?m)^\[hotpath\].*", first.partition("[hotpath] To see where")[0])
    assert len(ours) <= 8 and "Error" not in "".join(ours) and "the record goes to" in ours[-1]
    assert "deferred-checks" in first.partition("patches called:")[2].splitlines()[0]
    assert "[hotpath] warning" not in first and "not working" not in first
    assert "CPU RNG state changed" not in first + second


def test_the_record_has_cores_version_without_the_commit_of_this_repository(runs):
    """The tests' Core is a wheel inside our clone, so its own `__version__` has our commit."""
    start = (runs["patched"].folder / "tb/hotpath").glob("rank-*.jsonl")
    versions = json.loads(next(start).read_text().splitlines()[0])["versions"]
    assert versions["megatron-core"] == jobs.INSTALLED


def nested(job, rank):
    """How often each range was opened directly inside each other."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler, for the NVTX tool")
    log = job.folder / f"nvtx-{rank}"
    stacks, pairs = collections.defaultdict(list), collections.Counter()
    for line in log.read_text().splitlines() if log.exists() else ():
        thread, sign, *name = line.split(" ", 2)
        if sign == "+":
            pairs[stacks[thread][-1] if stacks[thread] else None, name[0]] += 1
            stacks[thread] += name
        else:
            stacks[thread].pop()
    assert not any(stacks.values())
    return pairs


def test_an_nvtx_tool_receives_nested_balanced_ranges(runs):
    pairs = nested(runs["patched"], 0)
    iteration, forward = Phase.ITERATION.value, Phase.FORWARD.value
    assert pairs[None, iteration] == pairs[iteration, STEP] == 6
    assert pairs[STEP, f"{STEP}.optimizer_step"] == pairs[STEP, Phase.GRAD_SYNC.value] == 6
    assert pairs[STEP, forward] == pairs[STEP, Phase.BACKWARD.value] == 12
    assert pairs[forward, Phase.DATA.value] >= 12
    assert pairs[iteration, Phase.CHECKPOINT.value] == 2
    assert pairs[None, Phase.EVALUATION.value] == 2  # after training, too
    assert any(name.endswith("mlp.forward.linear_fc1") for _, name in pairs)


def test_a_run_resumed_inside_the_profiled_window_has_ranges_to_its_end(runs):
    job = runs["patched from stock"]
    assert nested(job, 1)[Phase.ITERATION.value, STEP] == 2
    assert not nested(job, 0)
