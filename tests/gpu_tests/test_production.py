"""The flags that real jobs run with: one wait in a quiet step, two in one that prints."""

import pytest

from tests import comparing, jobs, printed, production
from tests.gpu_tests import gpu

# Steps 1 and 4 print. The last does not, so its values are still held when training ends.
FLAGS = [*comparing.BASE, *production.FLAGS, "--bf16", "--log-interval", 4, "--train-iters", 5]
QUIET, PRINTING = 2, 3  # indices of steps
EXPERTS = ["--num-experts", 2, "--expert-model-parallel-size", 2, "--disable-bias-linear"]
EXPERTS += ["--moe-token-dispatcher-type", "alltoall", "--moe-aux-loss-coeff", 0.01]


def check(folder, *flags, token_counts=0, **options):
    env = production.environment(folder)
    stock, patched = gpu.stock_and_patched(folder, *FLAGS, *flags, env=env, **options)
    assert jobs.numbers(patched) == jobs.numbers(stock)
    production.assert_logged_alike(stock, patched, range(1, 6))
    ours = printed.scalars(patched, ours=True)
    for name in ("phase_ms/backward", "wait_ms/gate", "goodput", "memory_gib/gpu_peak_allocated"):
        assert [step for step, value in ours[f"hotpath/{name}"] if value > 0] == [4, 5]
    rows = production.wandb_history(patched)
    assert [row["_step"] for row in rows if "hotpath/step_ms" in row] == ["4"]
    for before, after in zip(stock.steps, patched.steps, strict=True):
        assert before[QUIET]["runtime_waits"] > 15
        waits = [after[step]["runtime_waits"] - token_counts for step in (QUIET, PRINTING)]
        assert waits == [1, 2], [after[step]["waits"] for step in (QUIET, PRINTING)]
        assert after[QUIET]["file_calls"] == 0


def test_one_rank_without_transformer_engine(tmp_path):
    check(tmp_path, *jobs.OVERLAP, layers="local")


def test_tensor_and_pipeline_parallel(tmp_path):
    flags = [*jobs.OVERLAP, *comparing.TP, *comparing.PP, "--global-batch-size", 4]
    check(tmp_path, *flags, layers="engine", ranks=4, ours=["--hotpath-enable", "pipeline-waits"])


def test_context_parallel(tmp_path):
    flags = [*jobs.OVERLAP, "--context-parallel-size", 2, "--global-batch-size", 4]
    check(tmp_path, *flags, layers="engine", ranks=2)


@pytest.mark.parametrize("layers", gpu.LAYERS)
def test_experts_with_an_optimizer_of_their_own(tmp_path, layers):
    flags = [*EXPERTS, "--moe-per-layer-logging", "--global-batch-size", 4]
    check(tmp_path, *flags, layers=layers, ranks=2, token_counts=2)
