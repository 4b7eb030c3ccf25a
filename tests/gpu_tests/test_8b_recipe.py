"""examples/train_8b.sh at full size, as rank 0 of 8. The simulated GPU computes no values here."""

import json
import re
import sys

import pytest

from tests import jobs, recipes, simgpu, venvs
from tests.gpu_tests import gpu, strace

pytestmark = pytest.mark.skipif(
    not simgpu.active(), reason="only a simulated GPU runs without peers"
)

GIB = 2**30
PLAN = {1: {"mark": True, "nvtx": True}, 2: {"count_waits": True, "file_delay_us": 0}}
PROBED = """
import runpy, sys
sys.argv[:1] = {!r}
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def recipe(folder, *flags, prefix=(), check=True, **variables):
    probe = [jobs.ROOT / "tools/step_probe.py", folder, json.dumps(PLAN), jobs.SCRIPT]
    venvs.write_files(folder, {"probed.py": PROBED.format(list(map(str, probe)))})
    # torchrun starts one process, which the simulation then makes the first of eight.
    alone = {"GPUS_PER_NODE": 1, "SIMGPU_WORLD_SIZE": 8, "GLOBAL_BATCH_SIZE": 64}
    env = {"PYTHON": sys.executable, "TRAIN_SCRIPT": "probed.py", "TRAIN_ITERS": 5, **alone}
    env = jobs.environment("cuda", **env | variables)
    command = [*prefix, recipes.EXAMPLES / "train_8b.sh", *flags]
    done = venvs.run(*command, cwd=folder, env=env, check=check)
    return done.stdout + done.stderr, json.loads((folder / "probe-0.json").read_text())


@strace.needed
def test_a_step_waits_once_and_makes_no_file_call(tmp_path):
    gpu.need("engine")
    output, seen = recipe(tmp_path, prefix=strace.PREFIX)
    assert "data-parallel size: 8," in output and "attention is unfused" not in output
    assert re.search(r"number of parameters on .*: 8053329920\n", output)
    for step in seen["steps"][2:4]:
        assert (step["runtime_waits"], step["waits"]) == (1, {gpu.GATE: 1})
        assert step["file_calls"] == 0 and strace.calls(tmp_path, step["step"]) == []
    assert 60 * GIB < seen["peak_bytes"] < 179 * GIB


@pytest.mark.parametrize(
    ("version", "waits", "file_calls"),
    [("0.19.2", 225, 24 * 32 * 8), ("0.21.0", 227, 0)],  # 24 for each layer and microbatch
)
def test_a_stock_step_waits_hundreds_of_times(tmp_path, version, waits, file_calls):
    gpu.need("engine")
    _, seen = recipe(tmp_path, *gpu.STOCK, core_version=version)
    for step in seen["steps"][2:4]:
        assert (step["runtime_waits"], step["file_calls"]) == (waits, file_calls)


@pytest.mark.parametrize(
    "flags",
    [
        ["--attention-backend", "unfused"],
        ["--transformer-impl", "local", "--no-persist-layer-norm"],
    ],
    ids=["unfused", "local"],
)
def test_without_flash_attention_it_warns_before_memory_runs_out(tmp_path, flags):
    gpu.need("engine")
    output, _ = recipe(tmp_path, *flags, check=False, PYTHONUNBUFFERED=1)
    assert "its scores alone take about 128 GiB of this GPU's 179" in output
    assert "CUDA out of memory" in output


def test_another_attention_backend_can_be_chosen(tmp_path):
    """Megatron asserts if a variable that the script exports contradicts the flag."""
    gpu.need("engine")
    output, _ = recipe(tmp_path, "--attention-backend", "fused", check=False, NUM_LAYERS=1)
    # cuDNN cannot start on the simulated GPU, so the first forward pass is as far as it goes.
    assert "No dot product attention backend is available" in output
    assert "NVTE_FUSED_ATTN set to" not in output
