"""Megatron accepts what we tell people to add."""

import re

from megatron.hotpath.formats import advice
from tests import jobs
from tests.gpu_tests import gpu
from tests.printed import audit

FLAGS = [*jobs.SMALL, "--log-interval", 100]


def test_an_asynchronous_save_completes_and_the_audit_explains_its_waits(tmp_path):
    flags = [*advice.ASYNC_SAVE.partition("(")[0].split(), "--save", "saved", "--save-interval", 3]
    job = gpu.run(tmp_path, *FLAGS, *flags, "--train-iters", 5, "--hotpath-audit-steps", 4)
    assert (tmp_path / "saved/latest_checkpointed_iteration.txt").read_text() == "5"
    others = [site for site in audit(job, "host waits") if "phase gate" not in site]
    assert others and all("While an --async-save is pending" in site for site in others)


def test_expandable_segments_work_with_the_engines_graphs(tmp_path):
    settings = dict(re.findall(r"([A-Z_]+)=(\S+)", advice.EXPANDABLE_SEGMENTS))
    flags = [*FLAGS, "--cuda-graph-impl", "transformer_engine"]
    options = {"layers": "engine", "values": False}
    gpu.run(tmp_path / "both", *flags, env=settings, **options)
    del settings["NCCL_GRAPH_REGISTER"]
    job = gpu.run(tmp_path / "one", *flags, env=settings, check=False, **options)
    assert job.codes == [1] and "NCCL_GRAPH_REGISTER=0" in job.output
