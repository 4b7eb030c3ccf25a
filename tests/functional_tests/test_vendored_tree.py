"""A script that knows nothing of hotpath, in a vendored tree, on a Python that has only torch."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests import jobs, own_loops, venvs

pytestmark = pytest.mark.slow

STEP = "megatron.training.training.train_step"


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vendored")
    venvs.run(sys.executable, "-m", "megatron.hotpath", "vendor", folder / "made")
    tree = (folder / "made").rename(folder / "moved")
    venvs.run(sys.executable, "-m", "compileall", "-q", "-j2", tree / "megatron")
    shutil.copy(Path(__file__).with_name("plain_pretrain.py"), tree / "pretrain_gpt.py")
    return tree


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine without a GPU")
def test_without_a_gpu_a_tool_runs_as_on_stock_and_training_stops_with_one_line(tmp_path, tree):
    options = {"ranks": 1, "forked": True, "device": None, "env": {"PYTHONPATH": tree}}
    tool = jobs.run(
        tmp_path, *jobs.SMALL, script=[Path(__file__).with_name("cpu_tool.py")], **options
    )
    assert "the tool ran with transformer_engine" in tool.output and "[hotpath]" not in tool.output
    job = jobs.run(tmp_path, *jobs.SMALL, script=[tree / "pretrain_gpt.py"], check=False, **options)
    assert job.codes == [2] and "--hotpath-device cpu" in job.output.splitlines()[-1]


def test_a_loop_of_ones_own_keeps_a_record_and_stocks_losses(tmp_path, tree):
    given = {"ranks": 1, "forked": False, "env": {"PYTHONPATH": tree, "HOTPATH_DIR": "run"}}
    job = jobs.run(tmp_path, "{}", script=[own_loops.SCRIPT], **given)
    assert f"from {tree}/megatron/core" in job.output and own_loops.report(tmp_path)["steps"] == 12
    stock = own_loops.stock(tmp_path / "stock", with_={"ranks": 1})
    assert own_loops.losses(job) == own_loops.losses(stock)


@pytest.mark.skipif(not all(map(shutil.which, ("strace", "cc"))), reason="needs strace and cc")
def test_an_unchanged_script_has_our_ranges_and_no_file_call(tmp_path, tree):
    bare = venvs.Venv(
        tmp_path / "bare", ("msgspec*", "nvtx*", "rich*", "markdown_it*", "pygments*")
    )

    # The NVTX tool writes a line per range, so strace logs ranges and file calls in order.
    tool, log = tmp_path / "tool.so", tmp_path / "strace.txt"
    venvs.run("cc", "-shared", "-fPIC", "-o", tool, Path(__file__).with_name("nvtx_tool.c"))
    strace = ("strace", "-o", log, "-s", 100, "-e", "trace=%file,write")
    flags = (*jobs.SMALL, "--nvtx-ranges", "--log-interval", 6, "--hotpath-dir", "record")
    env = venvs.environment(RANK=0, WORLD_SIZE=1, MASTER_ADDR="127.0.0.1", MASTER_PORT=0)
    env["NVTX_INJECTION64_PATH"] = str(tool)
    output = venvs.run(*strace, bare.python, "pretrain_gpt.py", *flags, env=env, cwd=tree).stdout
    assert f"from {tree}/megatron/core" in output and "lm loss" in output

    start_up, *steps = log.read_text().split(f'+ {STEP}\\n"')
    assert len(steps) == 6 and f"{tree}/megatron/hotpath/_bundled/msgspec" in start_up
    for step in steps[2:5]:  # the first ones warm up, and the last one logs
        assert f"+ {STEP}.optimizer_step" in step
        # The tool's own writes and fstats take no path.
        assert re.findall(r'^(?!write)\w+\((?!\d+, "",).*', step, re.M) == []

    report = venvs.run(bare.python, "-m", "megatron.hotpath", "report", "record", env=env, cwd=tree)
    assert "1 rank" in report.stdout
