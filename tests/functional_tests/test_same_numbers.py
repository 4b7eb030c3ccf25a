"""Patched against stock: every loss and gradient norm, bit for bit, and the waits in a step."""

from pathlib import Path

import pytest

from tests import jobs

CLIP = 0.05
BASE = [*jobs.MODEL, *jobs.MOCK, "--ddp-bucket-size", 10000, "--clip-grad", CLIP]
BASE += ["--log-interval", 100, "--tensorboard-dir", "tb"]
DP = jobs.OVERLAP
TP = ["--tensor-model-parallel-size", 2]
PP = ["--pipeline-model-parallel-size", 2]
STOCK = ["--hotpath-disable", "all"]
COUNT = {2: {"count_waits": True}}
GATE = "megatron.hotpath.job.step.late.read"
P2P = "megatron.core.pipeline_parallel.p2p_communication._communicate"


def waits(job):
    """Per rank, in a steady step that prints nothing."""
    return [steps[3]["waits"] for steps in job.steps]


def both(folder, *flags, **options):
    stock = jobs.probe(folder / "stock", *flags, *STOCK, plan=COUNT, **options)
    patched = jobs.probe(folder / "patched", *flags, plan=COUNT, **options)
    assert jobs.numbers(patched) == jobs.numbers(stock)
    assert len(patched.steps[-1]) == 6
    return stock, patched


@pytest.mark.parametrize("precision", [[], ["--bf16"]], ids=["fp32", "bf16"])
@pytest.mark.parametrize("layout", [DP, TP, PP], ids=["dp", "tp", "pp"])
def test_same_numbers_and_one_read(tmp_path, layout, precision):
    stock, patched = both(tmp_path, *BASE, *layout, *precision)
    assert all(step["grad_norm"] > CLIP and step["loss"] for step in stock.steps[-1])
    for before, after in zip(waits(stock), waits(patched), strict=True):
        assert sum(before.values()) > 20
        # Upstream synchronises after each batched pipeline transfer; docs/patches.md says why.
        assert after.pop(P2P, 0) == before.get(P2P, 0)
        assert after == {GATE: 1}


def test_one_read_whatever_the_buckets_microbatches_mode_and_time_limit(tmp_path):
    more = ["--ddp-bucket-size", 1000, "--global-batch-size", 20, "--rerun-mode", "disabled"]
    more += ["--exit-duration-in-mins", 60, "--clip-grad", 100]  # and a norm too small to clip
    _, patched = both(tmp_path, *BASE, *DP, "--bf16", *more, core_version="0.18.2")
    assert waits(patched) == [{GATE: 1}] * 2


@pytest.mark.parametrize(("library", "version"), [("engine", "0.18.2"), ("apex", "0.19.2")])
def test_with_simulated_fused_kernels(tmp_path, library, version):
    script = Path(__file__).with_name("fused_kernels.py")
    options = {"script": script, "env": {"LIBRARY": library}, "core_version": version, "ranks": 1}
    stock, patched = both(tmp_path, *BASE, *DP, "--bf16", "--global-batch-size", 2, **options)
    assert not any("local_multi_tensor" in site for site in waits(stock)[0])
    assert waits(patched) == [{GATE: 1}]


def test_fp16_skips_the_same_steps(tmp_path):
    scaling = ["--fp16", "--initial-loss-scale", 2**20, "--hysteresis", 1, "--log-interval", 1]
    stock, patched = both(tmp_path, *BASE, *TP, *scaling)
    for field in ("loss scale", "learning rate"):
        assert patched.logged(field) == stock.logged(field) != {}
    skipped = [step["grad_norm"] is None for step in patched.steps[0]]
    assert any(skipped) and not all(skipped)


def test_experts_on_two_ranks(tmp_path):
    experts = ["--num-experts", 2, "--expert-model-parallel-size", 2, "--disable-bias-linear"]
    experts += ["--moe-aux-loss-coeff", 0.01, "--moe-token-dispatcher-type", "alltoall"]
    stock, patched = both(tmp_path, *BASE, *DP, "--bf16", *experts, "--log-interval", 3)
    assert patched.logged("load_balancing_loss") == stock.logged("load_balancing_loss") != {}


def test_patches_stand_alone(tmp_path):
    flags = [*BASE, "--bf16", "--global-batch-size", 2, "--train-iters", 3, "--log-interval", 2]
    with_all = jobs.numbers(jobs.probe(tmp_path / "all", *flags, ranks=1))
    for names in ("deferred-checks,late-logging", "step-tail", "phases"):
        rest = jobs.probe(tmp_path / names, *flags, "--hotpath-disable", names, ranks=1)
        assert jobs.numbers(rest) == with_all
        assert f"{names.split(',')[0]:<17} disabled" in rest.output
