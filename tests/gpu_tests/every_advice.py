"""All advice on every kind of job. `make test-advice` runs this file, and no other target does."""

import pytest

from tests import advised_jobs, advising

pytestmark = pytest.mark.timeout(1800)


@pytest.mark.parametrize("name", advised_jobs.ALL)
def test_together(tmp_path, name):
    assert advising.follow_all_advice(advised_jobs.ALL[name], tmp_path)


@pytest.mark.parametrize("name", ["dense", "experts", "pipeline"])
def test_alone(tmp_path, name):
    """No piece relies on a setting that another piece adds."""
    assert advising.follow_all_advice(advised_jobs.ALL[name], tmp_path, together=False)


_GRAPH = {"cuda_graph_impl": "full_iteration"}
_LAYERS = {"cuda_graph_impl": "transformer_engine"}
WITHHELD = {
    "experts": _GRAPH,
    "packed": _GRAPH,
    "local": _LAYERS,
    "pipeline-0.19": _GRAPH,
    "stock-0.19": _GRAPH,
    "saving": {**_GRAPH, "optimizer_cuda_graph": True},
    "fp16": {**_GRAPH, "optimizer_cuda_graph": True},
    "packed-pipeline": _LAYERS,
    "recomputed": _LAYERS,
    "experts-sinkhorn": {"moe_expert_capacity_factor": 1.25},
}


@pytest.mark.parametrize("name", WITHHELD)
def test_what_is_withheld_would_end_the_job(tmp_path, name):
    with pytest.raises(AssertionError, match=r"exit codes \[1\]"):
        advising.force(advised_jobs.ALL[name], tmp_path, WITHHELD[name])
