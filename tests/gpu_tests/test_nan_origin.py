"""On the GPU path too, a planted NaN is named with its module and its rank."""

import os

import pytest

from tests import asking, nans
from tests.functional_tests import planting
from tests.gpu_tests import gpu
from tests.nans import FC1


@pytest.mark.parametrize(
    ("layers", "layout", "flags"),
    [
        ("local", "dp", []),
        ("engine", "tp", ["--sequence-parallel", "--recompute-granularity", "selective"]),
        ("engine", "pp", []),
    ],
)
def test_each_module_rank_and_pass(tmp_path, layers, layout, flags):
    """NAN_MATRIX=1 runs every plant, and not every third."""
    plants = nans.matrix(layout)[:: 1 if os.environ.get("NAN_MATRIX") else 3]
    once = ("once backward", FC1, 1)
    flags = [*nans.LAYOUTS[layout], *flags, "--global-batch-size", 8 if layout == "dp" else 4]
    job = nans.plant(tmp_path, [*plants, once], *flags, run=gpu.run, layers=layers)
    nans.assert_traced(job, plants)
    last = job.failures[-1]
    assert (last["rank"], last["module"], last["nan"]["came_back"]) == (1, FC1, False)
    assert job.codes == [17, 17]


def test_a_cuda_graph_has_only_its_gradients_to_show(tmp_path):
    flags = ["--cuda-graph-impl", "full_iteration", "--train-iters", 7, "--hotpath-dir", "run"]
    planting.plant(tmp_path, "graph 1 6 always", *flags, run=gpu.run, layers="engine", ranks=2)
    failure = asking.failure(tmp_path / "run")
    assert (failure["kind"], failure["rank"], failure["step"]) == ("nan", 1, 6)
    assert failure["nan"]["came_back"] and failure["nan"]["parameters"]
    assert "CUDA graphs" in failure["evidence"]
