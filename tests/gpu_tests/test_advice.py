"""Megatron trains with what we tell people to add. every_advice.py tries more kinds of job."""

import pytest

from megatron.hotpath.formats.advice import table
from megatron.hotpath.formats.advice.setup import Setup
from tests import advised_jobs, advising, jobs, simgpu
from tests.gpu_tests import gpu

KINDS = ("dense", "experts", "pipeline", "fp16-tensor-local", "packed", "saving", "tuned")
NOT_RUN = {"RANK_CAPACITY"}  # it needs HybridEP, which cannot be simulated


@pytest.mark.full
@pytest.mark.skipif(not simgpu.active(), reason="runs one rank of several")
def test_each_piece_of_advice_runs_on_some_job(tmp_path):
    followed = set()
    for name in KINDS:
        followed |= advising.follow_all_advice(advised_jobs.ALL[name], tmp_path / name)
    assert advising.REMEDIES.keys() - followed == NOT_RUN


def test_expandable_segments_work_with_the_engines_graphs(tmp_path):
    graphed = Setup(settings={"cuda_graph_impl": "transformer_engine"})
    settings = dict(table.EXPANDABLE_SEGMENTS.changes_for(graphed))
    flags = [*jobs.SMALL, "--log-interval", 100, "--cuda-graph-impl", "transformer_engine"]
    options = {"layers": "engine", "values": False}
    gpu.run(tmp_path / "both", *flags, env=settings, forked=False, **options)
    del settings["NCCL_GRAPH_REGISTER"]
    job = gpu.run(tmp_path / "one", *flags, env=settings, check=False, **options)
    assert job.codes == [1] and "NCCL_GRAPH_REGISTER=0" in job.output
