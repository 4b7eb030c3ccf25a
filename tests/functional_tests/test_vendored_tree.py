"""A script that knows nothing of hotpath, in a vendored tree, on a Python that has only torch."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests import jobs, venvs

STEP = "megatron.training.training.train_step"

# Every NVTX range becomes a failed write, and so a line in strace's log.
SHOW_RANGES = """
import contextlib, os, runpy, sys, torch

def shown(original):
    def range_push(name):
        with contextlib.suppress(OSError):
            os.write(-1, name.encode())
        return original(name)
    return range_push

torch.cuda.nvtx.range_push = shown(torch.cuda.nvtx.range_push)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_an_unchanged_script_has_our_ranges_and_no_file_call(tmp_path):
    venvs.run(sys.executable, "-m", "megatron.hotpath", "vendor", tmp_path / "made")
    tree = (tmp_path / "made").rename(tmp_path / "moved")
    shutil.copy(Path(__file__).with_name("plain_pretrain.py"), tree / "pretrain_gpt.py")
    bare = venvs.Venv(
        tmp_path / "bare", ("msgspec*", "nvtx*", "rich*", "markdown_it*", "pygments*")
    )

    log = tmp_path / "strace.txt"
    strace = ("strace", "-o", log, "-s", 100, "-e", "trace=%file,write")
    flags = (*jobs.SMALL, "--nvtx-ranges", "--log-interval", 6, "--hotpath-dir", "record")
    env = venvs.environment(RANK=0, WORLD_SIZE=1, MASTER_ADDR="127.0.0.1", MASTER_PORT=0)
    command = (*strace, bare.python, "-c", SHOW_RANGES, "pretrain_gpt.py", *flags)
    output = venvs.run(*command, env=env, cwd=tree).stdout
    assert f"from {tree}/megatron/core" in output and "lm loss" in output

    start_up, *steps = log.read_text().split(f'write(-1, "{STEP}",')
    assert len(steps) == 6 and f"{tree}/megatron/hotpath/_bundled/msgspec" in start_up
    for step in steps[2:5]:  # the first ones warm up, and the last one logs
        assert f'"{STEP}.optimizer_step"' in step
        assert re.findall(r"^(?!write)\w+\(.*", step, re.M) == []

    report = venvs.run(bare.python, "-m", "megatron.hotpath", "report", "record", env=env, cwd=tree)
    assert "1 rank" in report.stdout
