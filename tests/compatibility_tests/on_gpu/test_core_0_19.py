"""Core 0.19, the last that saves asynchronously without nvidia-resiliency-ext."""

import re

from megatron.hotpath.formats import advice
from tests import jobs
from tests.gpu_tests import gpu
from tests.printed import audit

FLAGS = [*jobs.SMALL, "--log-interval", 100]


def test_an_asynchronous_save_completes_and_the_audit_explains_its_waits(tmp_path):
    flags = " ".join(re.findall(r"--[\w-]+(?: mcore)?", advice.ASYNC_SAVE)).split()
    flags += ["--save", "saved", "--save-interval", 3, "--train-iters", 5]
    job = gpu.run(tmp_path, *FLAGS, *flags, "--hotpath-audit-steps", 4, core_version="0.19.2")
    assert (tmp_path / "saved/latest_checkpointed_iteration.txt").read_text() == "5"
    others = [site for site in audit(job, "host waits") if "phase gate" not in site]
    assert others and all("While an --async-save is pending" in site for site in others)
