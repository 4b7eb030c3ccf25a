"""What the kernel sees of a step."""

import re
import shutil

import pytest

from tests import jobs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("strace"), reason="needs strace"),
]

# Without -f, strace follows the main thread alone. On a CPU, backward runs there too.
STRACE = ("strace", "-e", "trace=%file,connect", "-o", "calls-{rank}")
FLAGS = [*jobs.SMALL, "--nvtx-ranges", "--log-interval", 100, "--tensorboard-dir", "tb"]


def calls_in_steps_4_and_5(folder, version, *flags, ranks):
    options = {"core_version": version, "prefix": STRACE, "ranks": ranks}
    job = jobs.probe(folder, *FLAGS, *flags, plan={1: {"mark": True}}, **options)
    assert f"Megatron Core {version or jobs.INSTALLED}" in job.output
    calls = []
    for rank in range(ranks):
        trace = (folder / f"calls-{rank}").read_text()
        steps = re.search(r'step-probe/4".*?\n(.*)access\("/step-probe/6"', trace, re.DOTALL)[1]
        calls += [line for line in steps.splitlines() if "step-probe" not in line]
    return calls


@pytest.mark.parametrize("version", ["0.18.2", None])
def test_a_patched_step_makes_no_file_call(tmp_path, version):
    assert calls_in_steps_4_and_5(tmp_path, version, "--num-workers", 1, ranks=2) == []


def test_a_stock_step_on_core_0_18_does(tmp_path):
    calls = calls_in_steps_4_and_5(tmp_path, "0.18.2", "--hotpath-disable", "all", ranks=1)
    assert sum("stat" in call and "param_and_grad_buffer.py" in call for call in calls) == 2 * 14
