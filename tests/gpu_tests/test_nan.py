"""A planted NaN stops every rank before it reaches the weights."""

import pytest

from tests.functional_tests.planting import plant
from tests.gpu_tests import gpu


def assert_stopped(job, what):
    _, rank, step, _ = what.split()
    assert set(job.codes) == {17} and job.finite == [True] * len(job.codes)
    # Not always the first line: an earlier pipeline stage gets the NaN as its gradient.
    assert any(f"rank={rank}" in line and "result=nan" in line for line in job.tracked)
    assert len(job.losses) == int(step) - 1


@pytest.mark.parametrize("layers", gpu.LAYERS)
@pytest.mark.parametrize("what", ["loss 0 3 once", "bucket 0 1 always", "bucket 0 3 once"])
def test_on_one_gpu(tmp_path, layers, what):
    # A fused weight gradient would pass the planted hook by.
    flags = ["--no-gradient-accumulation-fusion"]
    assert_stopped(plant(tmp_path, what, *flags, run=gpu.run, layers=layers), what)


@pytest.mark.parametrize(
    ("layers", "layout"),
    [
        ("local", []),
        ("engine", ["--tensor-model-parallel-size", 2]),
        ("engine", ["--pipeline-model-parallel-size", 2]),
    ],
    ids=["dp", "tp", "pp"],
)
def test_on_one_rank_of_two(tmp_path, layers, layout):
    what = "loss 1 3 once"
    assert_stopped(plant(tmp_path, what, *layout, run=gpu.run, layers=layers, ranks=2), what)


@pytest.mark.parametrize("kind", ["local", "transformer_engine"])
def test_while_graphs_replay(tmp_path, kind):
    what, flags = "loss 0 6 once", ["--cuda-graph-impl", kind, "--train-iters", 7]
    assert_stopped(plant(tmp_path, what, *flags, run=gpu.run, layers="engine"), what)


@pytest.mark.parametrize(
    ("layers", "step"), [("local", 4), ("engine", 6)], ids=["capture", "replay"]
)
def test_in_a_graph_of_the_whole_step(tmp_path, layers, step):
    flags = ["--cuda-graph-impl", "full_iteration", "--train-iters", 7, "--rerun-mode", "disabled"]
    job = plant(tmp_path, f"graph 1 {step} always", *flags, run=gpu.run, layers=layers, ranks=2)
    assert "CUDA graph capture done" in job.output
    assert (job.codes, job.finite, len(job.losses)) == ([1, 1], [True, True], step - 1)
    assert "Unexpected result nan" in job.outputs[1]
