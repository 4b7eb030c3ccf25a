"""What the kernel sees of a step on a GPU, where the backward pass has a thread of its own."""

import pytest

from tests import jobs
from tests.gpu_tests import gpu, strace

pytestmark = strace.needed

FLAGS = [*jobs.SMALL, "--nvtx-ranges", "--log-interval", 100, "--tensorboard-dir", "tb"]


def calls_in_a_step(folder, *flags, **options):
    gpu.probe(
        folder,
        *FLAGS,
        *flags,
        plan={1: {"mark": True, "nvtx": True}},
        prefix=strace.PREFIX,
        values=False,
        **options,
    )
    return strace.calls(folder, step=4)


@pytest.mark.parametrize("layers", gpu.LAYERS)
def test_a_patched_step_makes_no_file_call(tmp_path, layers):
    assert calls_in_a_step(tmp_path, "--num-workers", 1, layers=layers) == []


def test_a_planted_call_is_seen_on_autograds_thread(tmp_path):
    script = jobs.ROOT / "tests/functional_tests/timed_gpt.py"
    calls = calls_in_a_step(tmp_path, script=script, env={"STRAY_CALLS": 1})
    assert {thread for thread, call in calls if "notes-0.txt" in call} == {"autograd"}
