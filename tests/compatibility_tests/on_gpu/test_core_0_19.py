"""Core 0.19, the last that saves asynchronously without nvidia-resiliency-ext."""

import json

import pytest

from megatron.hotpath.formats.advice import table
from megatron.hotpath.formats.advice.setup import Setup
from tests import causes, jobs
from tests.gpu_tests import gpu, test_production
from tests.printed import audit

pytestmark = pytest.mark.full

FLAGS = [*jobs.SMALL, "--log-interval", 100]
ASYNC = ["--async-save", "--use-persistent-ckpt-worker", "--async-strategy", "mcore"]


def test_an_asynchronous_save_completes_and_the_audit_explains_its_waits(tmp_path):
    flags = table.ASYNC_SAVE.spelled(Setup(versions={"megatron-core": "0.19.2"})).split()
    flags += ["--save", "saved", "--save-interval", 3, "--train-iters", 5]
    flags += ["--hotpath-audit-steps", 4]
    stock, patched = gpu.stock_and_patched(tmp_path, *FLAGS, *flags, core_version="0.19.2", plan={})
    assert jobs.numbers(patched) == jobs.numbers(stock)
    assert (patched.folder / "saved/latest_checkpointed_iteration.txt").read_text() == "5"
    others = [site for site in audit(patched, "host waits") if "phase gate" not in site]
    assert others and all("While an --async-save is pending" in site for site in others)

    # Step 3 was written while training went on.
    load = ["--load", patched.folder / "saved", "--ckpt-step", 3, "--train-iters", 5, *gpu.STOCK]
    resumed = gpu.probe(tmp_path / "resumed", *FLAGS, *load, core_version="0.19.2")
    assert jobs.numbers(resumed) == [steps[3:] for steps in jobs.numbers(stock)]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_slow_disk_is_blamed_on_its_rank(tmp_path, asynchronous):
    flags = ["--bf16", *causes.SAVES, *ASYNC * asynchronous]
    options = {"run": gpu.run, "ranks": 2, "core_version": "0.19.2"}
    # The delay must outweigh a busy machine's planning, and the steps that hide a background write.
    options["env"] = {"FSYNC_SECONDS": 8 if asynchronous else 3}
    found = causes.train(tmp_path, {"slow_disk": [0]}, *flags, **options).report["found"]
    assert (
        found["checkpoint"]["ranks"] == [0] and "Rank 1 waited" in found["checkpoint"]["evidence"]
    )
    assert ("--async-save" in found["checkpoint"]["advice"]) != asynchronous


def test_the_production_flags_with_experts_that_have_an_optimizer_of_their_own(tmp_path):
    flags = [*test_production.EXPERTS, "--global-batch-size", 4]
    options = {"layers": "engine", "ranks": 2, "core_version": "0.19.2"}
    test_production.check(tmp_path, *flags, token_counts=2, **options)


def test_a_host_that_runs_further_ahead_reserves_no_more_memory(tmp_path):
    flags = [*FLAGS, "--hidden-size", 2048, "--num-layers", 4, "--train-iters", 3]
    options = {"layers": "engine", "values": False, "env": {"SIMGPU_KERNEL_US": 500}}
    ran = gpu.stock_and_patched(tmp_path, *flags, core_version="0.19.2", **options)
    stock, patched = (json.loads((job.folder / "probe-0.json").read_text()) for job in ran)
    assert patched["peak_reserved_bytes"] < stock["peak_reserved_bytes"]
