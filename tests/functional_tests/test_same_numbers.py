"""Patched against stock: every loss and gradient norm, bit for bit, and the waits in a step."""

from pathlib import Path

import pytest

from tests import jobs
from tests.comparing import BASE, DP, GATE, PP, TP, assert_same_numbers_and_one_read, both, waits


@pytest.mark.parametrize(
    "precision", [pytest.param([], marks=pytest.mark.slow), ["--bf16"]], ids=["fp32", "bf16"]
)
@pytest.mark.parametrize("layout", [DP, TP, PP], ids=["dp", "tp", "pp"])
def test_same_numbers_and_one_read(tmp_path, layout, precision):
    assert_same_numbers_and_one_read(tmp_path, *layout, *precision)


def test_one_read_whatever_the_buckets_microbatches_mode_and_time_limit(tmp_path):
    more = ["--ddp-bucket-size", 1000, "--global-batch-size", 20, "--rerun-mode", "disabled"]
    more += ["--exit-duration-in-mins", 60, "--clip-grad", 100]  # and a norm too small to clip
    _, patched = both(tmp_path, *BASE, *DP, "--bf16", *more)
    assert waits(patched) == [{GATE: 1}] * 2


@pytest.mark.parametrize(
    ("library", "version"),
    [pytest.param("engine", "0.18.2", marks=pytest.mark.slow), ("apex", None)],
)
def test_with_simulated_fused_kernels(tmp_path, library, version):
    script = Path(__file__).with_name("fused_kernels.py")
    options = {"script": script, "env": {"LIBRARY": library}, "core_version": version, "ranks": 1}
    stock, patched = both(tmp_path, *BASE, *DP, "--bf16", "--global-batch-size", 2, **options)
    assert not any("local_multi_tensor" in site for site in waits(stock)[0])
    assert waits(patched) == [{GATE: 1}]


@pytest.mark.slow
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
        assert f" {3 + len(names.split(','))} disabled" in rest.output  # with the three opt-ins
