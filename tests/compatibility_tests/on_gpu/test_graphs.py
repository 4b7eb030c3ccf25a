"""A CUDA graph of the whole iteration with the NaN checks on, where stock Megatron refuses that."""

import pytest

from tests import comparing, jobs
from tests.compatibility_tests.test_cores import on
from tests.functional_tests.planting import plant
from tests.gpu_tests import gpu

pytestmark = pytest.mark.full

GRAPH = ["--cuda-graph-impl", "full_iteration"]
BY_SCOPE = ["--cuda-graph-impl", "local", "--cuda-graph-scope", "full_iteration"]
OPTIMIZER = ["--optimizer-cuda-graph"]


@pytest.mark.parametrize(
    ("version", "graphs", "ours"),
    [
        ("0.17.1", [*BY_SCOPE, *OPTIMIZER], []),
        ("0.18.2", GRAPH, OPTIMIZER),  # stock 0.18 cannot capture its optimizer
        ("0.20.1", [*GRAPH, *OPTIMIZER], []),
    ],
)
def test_it_has_stocks_losses_and_one_wait(tmp_path, version, graphs, ours):
    flags = [*comparing.BASE, *jobs.OVERLAP, "--bf16", "--train-iters", 7, *graphs]
    options = on(version) | {"layers": "engine", "ours": ours}
    options["stocks"] = ["--no-check-for-nan-in-loss-and-grad"]
    stock, patched = gpu.stock_and_patched(tmp_path, *flags, **options)
    assert jobs.numbers(patched) == jobs.numbers(stock)
    assert "Optimizer CUDA graph capture done" in patched.output
    assert [step["runtime_waits"] for step in patched.steps[0][4:6]] == [1, 1]


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (["--save", "saved", "--save-interval", 100], 16),  # after a rerun, which replays again
        ([*OPTIMIZER, "--rerun-mode", "disabled"], 1),
    ],
    ids=["rerun", "no-rerun"],
)
def test_a_nan_in_a_replay_stops_the_job_and_names_the_rank(tmp_path, flags, code):
    options = {"run": gpu.run, "layers": "engine", "ranks": 2, "core_version": "0.19.2"}
    job = plant(tmp_path, "graph 1 6 always", *GRAPH, "--train-iters", 7, *flags, **options)
    assert "CUDA graph capture done" in job.output
    assert (job.codes, job.finite, len(job.losses)) == ([code, code], [True, True], 5)
    assert any("rank=1" in line and "result=nan" in line for line in job.tracked)
