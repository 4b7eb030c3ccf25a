"""`hotpath plan` against the same jobs, run in full on the simulated GPU."""

import re

import pytest

from tests import planning, recipes, venvs
from tests.planning import GIB, SMALL, command, plan, real_peak

pytestmark = [pytest.mark.slow, pytest.mark.full]


def test_the_8b_recipe_needs_another_layout_on_small_gpus_and_trains_with_it(tmp_path):
    flags = recipes.training_flags(tmp_path, "train_8b.sh", TRAIN_ITERS="2")
    found = plan(tmp_path, "--gpus 8 --memory-gib 40 --search --layouts 1", *flags)
    (stage,), layout = found["stages"], found["layouts"][0]
    assert not found["fits"] and stage["headroom_bytes"] < -60 * GIB
    assert stage["peak_reserved_bytes"] + stage["allowance_bytes"] < 178 * GIB  # a B200's
    parameters = 8_053_329_920
    expected = {"parameters": 2, "gradients": 4, "optimizer": 12 / 8}
    for part, width in expected.items():
        assert stage["parts"][part] == pytest.approx(width * parameters, rel=0.001)
    assert sum(stage["parts"].values()) == stage["peak_allocated_bytes"]
    # Its output is the largest tensor in a layer, and a layer's norm is fused with it.
    name, size = next(iter(stage["activations"].items()))
    assert name == "decoder.layers.*.mlp.linear_fc1"
    assert size == pytest.approx(32 * 8192 * (21504 + 4096) * 2, rel=0.01)

    assert layout["fits"] and not layout["remove"]
    assert layout["flags"][layout["flags"].index("--global-batch-size") + 1] == "64"
    usable = (layout["peak_reserved_bytes"] + layout["headroom_bytes"]) / GIB
    assert 30 < usable < 39
    for rank in (0, 7):
        device = f"--ngc --world-size 8 --rank {rank} --memory-gib {usable}"
        assert real_peak(tmp_path, device, *flags, *layout["add"]) < usable * GIB


@pytest.mark.parametrize("chunks", [[], ["--num-layers-per-virtual-pipeline-stage", 1]])
def test_a_stage_that_was_not_run_has_the_peak_of_its_whole_job(tmp_path, chunks):
    flags = [*SMALL, "--pipeline-model-parallel-size", 4, "--micro-batch-size", 2, *chunks]
    flags += ["--global-batch-size", 64]
    stages = plan(tmp_path, "--gpus 8", *flags)["stages"]
    places = [(stage["rank"], stage["derived_from"]) for stage in stages]
    assert places == [(0, None), (2, None), (4, 1), (6, None)]
    real = real_peak(tmp_path, "--ngc --world-size 8 --rank 4", *flags)
    assert stages[2]["peak_allocated_bytes"] == pytest.approx(real, rel=0.02)
    assert stages[1]["peak_allocated_bytes"] > 1.08 * real


def test_a_load_peaks_as_a_real_one_does(tmp_path):
    """With values, the simulated GPU really saves and loads."""
    flags = [*SMALL, "--seq-length", 32, "--global-batch-size", 1, "--num-layers", 2, "--swiglu"]
    flags += ["--no-gradient-accumulation-fusion", "--save", "ck", "--load", "ck"]
    flags += ["--save-interval", 100]
    (stage,) = plan(tmp_path, "--gpus 1", *flags)["stages"]
    assert not (tmp_path / "ck").exists()
    real_peak(tmp_path, "--values", *flags, "--exit-interval", 2)
    resumed = real_peak(tmp_path, "--values", *flags)
    assert stage["peak_phase"] == "loading"
    assert stage["peak_allocated_bytes"] == pytest.approx(resumed, rel=0.02)


def test_experts_get_their_share_and_then_more(tmp_path):
    flags = [*SMALL, "--num-layers", 2, "--num-experts", 6, "--expert-model-parallel-size", 2]
    rows, width = 1024 * 2 * 2, 2048 * 2  # in both layers' experts, and a row of their first output
    for dispatcher in ("alltoall", "allgather"):
        more = ["--moe-token-dispatcher-type", dispatcher]
        (stage,) = plan(tmp_path, "--gpus 2 --imbalance 1.5", *flags, *more)["stages"]
        first = [size for name, size in stage["activations"].items() if name.endswith("linear_fc1")]
        assert first == [pytest.approx(rows * width, rel=0.01)]
        growth = stage["imbalanced_allocated_bytes"] - stage["peak_allocated_bytes"]
        assert 0.5 * rows * width < growth < 2 * rows * width


def test_a_jobs_files_and_services_are_neither_needed_nor_touched(tmp_path):
    venvs.write_files(tmp_path, {"job/ck/latest_checkpointed_iteration.txt": "7"})
    outputs = "--save job/ck --load job/ck --save-interval 5 --async-save --eval-iters 10"
    outputs += " --tensorboard-dir job/tb --hotpath-dir job/record --data-cache-path job/cache"
    outputs += " --wandb-project p --wandb-exp-name e --wandb-save-dir job/wandb --log-progress"
    inputs = "--data-path /absent/text --split 9,1,0 --tokenizer-type HuggingFaceTokenizer"
    inputs += " --tokenizer-model absent/tokenizer --vocab-size 8192"
    flags = [*planning.MODEL, *outputs.split(), *inputs.split(), "--tensor-model-parallel-size", 2]
    found = plan(tmp_path, "--gpus 4096 --gpu h100", *flags, "--global-batch-size", 2**20)
    left = [path.name for path in tmp_path.rglob("*")]
    assert sorted(left) == ["ck", "job", "latest_checkpointed_iteration.txt"]
    phases = {"start-up", "loading", "step", "update", "evaluation", "saving"}
    assert found["fits"] and found["stages"][0]["phases"].keys() == phases
    connections, tokenizer = found["warnings"]
    assert "CUDA_DEVICE_MAX_CONNECTIONS=1" in connections and "8,192" in tokenizer


OWN_SCRIPT = """
import os, sys, torch
from megatron.hotpath import gpt
from megatron.hotpath.gpt import pretraining

def datasets(sizes):
    open("/absent/conversations.jsonl")

if log := os.environ.get("LOG"):
    os.makedirs(log)
held = torch.empty(2**30, dtype=torch.uint8, device="cuda")
pretraining.build_datasets = datasets
gpt.main()
"""


def test_a_users_script_is_what_runs(tmp_path):
    venvs.write_files(tmp_path, {"own.py": OWN_SCRIPT})
    found = plan(tmp_path, "--gpus 8 --script own.py --memory-gib 3", *SMALL, code=3)
    assert GIB < found["stages"][0]["parts"]["other"] < 1.2 * GIB
    assert ["conversations.jsonl" in warning for warning in found["warnings"]] == [True]
    assert "--script own.py --search -- --num-layers 8" in found["next"]

    done = command(tmp_path, "--gpus 8 --script own.py", *SMALL, "--save=out", env={"LOG": "out"})
    assert done.returncode == 1 and "plan writes to no path in the flags" in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (
            "--tensor-model-parallel-size 3",
            r"Megatron refuses these flags: world size \(8\) is not",
        ),
        ("--num-layrs 2", "unrecognized arguments: --num-layrs"),
        ("--global-batch-size 1001", r"Megatron refuses these flags: .*1001"),
        ("--num-experts 8 --moe-token-dispatcher-type flex", "flex cannot be planned"),
    ],
)
def test_a_refusal_is_one_line(tmp_path, flags, reason):
    done = command(tmp_path, "--gpus 8", *SMALL, *flags.split())
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()[1:]
    assert re.search(reason, line)


def test_any_rank_trains_under_a_limit_on_addresses(tmp_path):
    """A middle stage's second tensor rank has no data, and this one maps far more than it may."""
    flags = [*SMALL, "--tensor-model-parallel-size", 2, "--pipeline-model-parallel-size", 4]
    flags += ["--hidden-size", 32768, "--num-attention-heads", 256, "--global-batch-size", 4096]
    limit = ["bash", "-c", f'ulimit -v {32 * 2**20}; exec "$@"', "bash"]
    start = ["-m", "megatron.hotpath.gpt", *flags]
    device = "--ngc --world-size 8192 --rank 2049"
    assert planning.simulate(tmp_path, device, *start, prefix=limit).returncode == 0


def test_a_rank_that_makes_no_update_fails(tmp_path):
    program = "import torch; torch.distributed.init_process_group('nccl')"
    done = planning.simulate(tmp_path, "--world-size 8 --rank 3", "-c", program, check=False)
    assert done.returncode == 1 and "this rank made no update" in done.stderr
