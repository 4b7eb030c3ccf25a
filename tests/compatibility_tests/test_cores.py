"""Training on each Core that ships a loop. tests/functional_tests covers the installed one."""

import gzip
import json
from pathlib import Path

import pytest

from megatron.hotpath.analysis.sources.records.reader import load_run
from megatron.hotpath.commands import main
from tests import jobs, own_loops, production, verifying
from tests.comparing import DP, PP, STOCK, TP, assert_same_numbers_and_one_read

pytestmark = pytest.mark.full

OTHERS = [version for version in jobs.CORES[1:] if version != jobs.INSTALLED]


def on(version):
    script = Path(__file__).with_name("pretrain_0_17.py") if version == "0.17.1" else jobs.SCRIPT
    return {"core_version": version, "script": script}


@pytest.mark.parametrize("version", OTHERS)
def test_data_parallel_with_the_production_flags(tmp_path, version):
    flags, env = [*DP, "--bf16", *production.FLAGS], production.environment(tmp_path)
    ran = assert_same_numbers_and_one_read(tmp_path, *flags, env=env, **on(version))
    production.assert_logged_alike(*ran, range(1, 7))


@pytest.mark.parametrize("layout", [TP, PP], ids=["tp", "pp"])
@pytest.mark.parametrize("version", ["0.19.2", "0.20.1"])
def test_model_parallel(tmp_path, version, layout):
    assert_same_numbers_and_one_read(tmp_path, *layout, "--bf16", **on(version))


@pytest.mark.parametrize("version", OTHERS)
def test_a_resumed_run_is_profiled_and_recorded_under_its_own_steps(tmp_path, version):
    flags = [*jobs.SMALL, "--exit-duration-in-mins", 60, "--tensorboard-dir", "tb"]
    options = on(version) | {"ranks": 1}
    whole = jobs.probe(tmp_path, *flags, "--save", "saved", "--save-interval", 2, *STOCK, **options)
    flags += ["--load", "saved", "--ckpt-step", 2, "--profile", "--use-pytorch-profiler"]
    resumed = jobs.probe(
        tmp_path, *flags, "--profile-step-start", 3, "--profile-step-end", 5, **options
    )

    assert jobs.numbers(resumed) == [steps[2:] for steps in jobs.numbers(whole)]
    assert (
        f"Megatron Core {version}" in resumed.output and "[hotpath] warning" not in resumed.output
    )
    run = load_run(tmp_path / "tb")
    assert sorted([*run.warm_up, *run.steps, *run.watched]) == [3, 4, 5, 6]
    assert (run.counts["tokens"] == 8 * 64).all() and run.counts["mega_operations"].max() > 0
    trace = json.loads(gzip.decompress((tmp_path / "torch_profile/rank-0.json.gz").read_bytes()))
    steps = [event["name"] for event in trace["traceEvents"] if "ProfilerStep" in event["name"]]
    assert steps == ["ProfilerStep#3", "ProfilerStep#4"]


@pytest.mark.parametrize("version", ["0.18.2", "0.19.2", "0.20.1"])
def test_the_time_limit_stops_the_job_in_the_step_where_it_runs_out(tmp_path, version):
    script = ["-m", "megatron.hotpath.run", jobs.ROOT / "tests/functional_tests/own_script.py"]
    clock = {"MINUTES_GONE_IN_STEP_3": 59.1, "MINUTES_GONE_IN_STEP_4": 60.1}
    options = {"script": script, "ranks": 1, "forked": True, "env": clock, "core_version": version}
    job = jobs.run(tmp_path, *jobs.SMALL, "--exit-duration-in-mins", 60, **options)
    assert list(job.losses) == [1, 2, 3, 4] and "exiting program after 60." in job.output


@pytest.mark.parametrize("version", jobs.CORES[:-1])
def test_a_loop_of_ones_own(tmp_path, version):
    options = {"with_": {"core_version": version, "ranks": 1}, "extras": True}
    job = own_loops.run(tmp_path, **options)
    stock = own_loops.stock(tmp_path / "stock", **options)
    assert own_loops.losses(job) == own_loops.losses(stock) and "not working" not in job.output
    found = own_loops.report(tmp_path)
    assert found["steps"] == 12 and found["phases"].keys() >= {"optimizer", "offload", "evaluation"}


def test_compare_shows_the_stat_calls_go(tmp_path, capsys):
    flags = [*jobs.SMALL, "--tensorboard-dir", "tb", "--profile", "--use-pytorch-profiler"]
    flags += ["--profile-step-start", 0, "--profile-step-end", 5]
    flags += ["--pytorch-profiler-collect-callstack"]
    for side, more in (("a", STOCK), ("b", [])):
        jobs.run(tmp_path / side, *flags, *more, core_version="0.18.2", forked=True)
    assert (
        main(["compare", *(str(tmp_path / side / "torch_profile") for side in "ab"), "--json"]) == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert result["a"]["file_calls"] >= 2 and result["b"]["file_calls"] == 0
    assert result["a"]["steps"] <= 4  # stock's step 0 is empty
    assert all(phase["a_ms"] and phase["b_ms"] for phase in result["phases"].values())


@pytest.mark.parametrize("version", OTHERS)
def test_verify(tmp_path, version):
    command = (*verifying.PYTHON, "-m", "megatron.hotpath.run", on(version)["script"], *jobs.SMALL)
    flags = (
        "--save",
        "saved",
        "--save-interval",
        2,
        "--tensorboard-dir",
        "tb",
        "--log-interval",
        6,
    )
    result = verifying.verify(
        tmp_path, *command, *flags, env=jobs.environment(core_version=version)
    )
    waits = 9 if version == "0.17.1" else 1  # that Core's script makes eight blocking uploads
    assert (result["verdict"], result["steps"], result["waits"]["patched"]) == ("same", 4, waits)
    assert result["megatron"].startswith(version) and list(tmp_path.iterdir()) == []
