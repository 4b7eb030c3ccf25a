"""torch.compile in traces: real ones from torch's profiler, and simulated ones with a GPU."""

import sys

import pytest

from tests import jobs, venvs
from tests.traces import ALL_REDUCE, TraceBuilder, blamed, run_json, steady

SCRIPT = """
import torch
from torch.profiler import profile, schedule

torch._dynamo.config.recompile_limit = 99

@torch.compile(backend="eager", dynamic=False)
def padded(rows, length):
    return torch.nn.functional.pad(rows, (0, length)).sin()

def train_one(length):
    padded(torch.ones(8), length)

train_one(1)
for name, stacks, lengths in (
    ("stacks", True, range(2, 6)), ("plain", False, range(6, 10)), ("healthy", False, [1] * 4)
):
    once = schedule(wait=0, warmup=0, active=4, repeat=1)
    with profile(with_stack=stacks, schedule=once) as profiler:
        for length in lengths:
            train_one(length)
            profiler.step()
    profiler.export_chrome_trace(name + ".json")
"""


def test_real_traces_name_what_they_can(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(SCRIPT)
    venvs.run(sys.executable, "mine.py", cwd=tmp_path, env=jobs.environment())
    for name, said in (("stacks", "padded, under mine.py"), ("plain", "to 0/8 in torch's logs")):
        result = run_json(capsys, tmp_path / f"{name}.json")
        assert blamed(result) == [("recompile", [0])]  # and no file_io, though it reads sources
        assert said in result["findings"][0]["evidence"]
    assert "recompile" not in str(run_json(capsys, tmp_path / "healthy.json"))


def compiling(steps, name="dynamo", idle=20_000):
    trace = steady(steps=5, idle=idle)
    for t in (100_000 * step for step in steps):
        trace.add("cpu_op", name, t + 30_000, 30_000).label("Python GC", t + 45_000, 9_000)
        trace.frames(["inspect.py(1): getsource", "<built-in function stat>"], t + 41_000, 3_000)
    return trace


@pytest.mark.parametrize(
    "name",
    [
        "dynamo",
        "_compile.compile_inner (dynamo_timed)",
        "_compile.<locals>.compile_inner (dynamo_timed)",
    ],
)
def test_a_compile_costs_the_gpus_idle_time_with_all_that_it_calls(tmp_path, capsys, name):
    (found,) = run_json(capsys, compiling(range(5), name).write(tmp_path))["findings"]
    assert (found["cause"], found["ms_per_step"]) == ("recompile", pytest.approx(20, abs=0.1))


def test_a_compile_that_queued_kernels_hide_is_no_finding(tmp_path, capsys):
    assert run_json(capsys, compiling(range(5), idle=0).write(tmp_path))["findings"] == []


def test_one_compile_is_a_warning(tmp_path, capsys):
    result = run_json(capsys, compiling([2]).write(tmp_path))
    assert result["findings"] == []
    assert any("torch.compile cost 20.0 ms in step 3" in each for each in result["warnings"])


def test_the_rank_that_compiles_is_no_straggler(tmp_path, capsys):
    for rank in range(4):
        trace, late = TraceBuilder(rank, 4), 40_000 * (rank == 2)
        for step, t in enumerate(range(0, 500_000, 100_000)):
            trace.step(step, t, 99_990).kernel(t + 20, 9_980, launch=t + 10)
            if late:
                trace.add("cpu_op", "dynamo", t + 10_000, late)
            trace.kernel(t + 10_010 + late, 48_990, launch=t + 10_000 + late)
            trace.kernel(t + 59_000 + late, 40_990 - late, ALL_REDUCE, launch=t + 10_020 + late)
        trace.write(tmp_path)
    result = run_json(capsys, tmp_path)
    assert blamed(result) == [("recompile", [2])]
    assert result["findings"][0]["ms_per_step"] == pytest.approx(40, abs=0.1)
