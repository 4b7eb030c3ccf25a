"""Megatron accepts what we tell people to add."""

import re

from megatron.hotpath.formats import advice
from tests import jobs
from tests.gpu_tests import gpu

FLAGS = [*jobs.SMALL, "--log-interval", 100]


def test_expandable_segments_work_with_the_engines_graphs(tmp_path):
    settings = dict(re.findall(r"([A-Z_]+)=(\S+)", advice.EXPANDABLE_SEGMENTS))
    flags = [*FLAGS, "--cuda-graph-impl", "transformer_engine"]
    options = {"forked": False, "layers": "engine", "values": False}
    gpu.run(tmp_path / "both", *flags, env=settings, **options)
    del settings["NCCL_GRAPH_REGISTER"]
    job = gpu.run(tmp_path / "one", *flags, env=settings, check=False, **options)
    assert job.codes == [1] and "NCCL_GRAPH_REGISTER=0" in job.output
