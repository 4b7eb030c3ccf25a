import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import jobs

LAUNCHER = ("-m", "megatron.hotpath.run")
OWN_SCRIPT = Path(__file__).with_name("own_script.py")


def test_the_launcher_patches_a_script_and_keeps_its_config(tmp_path):
    options = {"script": (*LAUNCHER, OWN_SCRIPT), "ranks": 1, "forked": True}
    patched = jobs.run(tmp_path / "a", *jobs.SMALL, **options)
    stock = jobs.run(tmp_path / "b", *jobs.SMALL, "--hotpath-disable", "all", **options)
    assert f"started as {OWN_SCRIPT} beside {OWN_SCRIPT.parent}" in patched.output
    assert patched.losses == stock.losses != {}
    assert stock.output.count("config built") == 6 * 4
    assert patched.output.count("config built") == 3  # again each time the script changed `args`


@pytest.mark.parametrize(
    "clock",
    [
        {"MINUTES_GONE_IN_STEP_3": 59.1, "MINUTES_GONE_IN_STEP_4": 60.1},
        {"MINUTES_GONE_IN_EVALUATION": 60.1},
    ],
)
def test_a_time_limit_stops_the_job_in_the_step_where_it_runs_out(tmp_path, clock):
    options = {"script": (*LAUNCHER, OWN_SCRIPT), "ranks": 1, "forked": True, "env": clock}
    flags = ["--exit-duration-in-mins", 60, "--eval-interval", 4, "--eval-iters", 1]
    job = jobs.run(tmp_path, *jobs.SMALL, *flags, **options)
    assert list(job.losses) == [1, 2, 3, 4] and "exiting program after 60." in job.output


def test_a_signal_to_one_rank_stops_all_in_that_step(tmp_path):
    options = {"script": (*LAUNCHER, OWN_SCRIPT), "env": {"SIGNAL_IN_STEP": "3 rank 1"}}
    job = jobs.run(tmp_path, *jobs.SMALL, "--exit-signal-handler", forked=True, **options)
    assert list(job.losses) == [1, 2, 3] and "after receiving SIGTERM" in job.output


def test_help_needs_no_gpu_and_lists_our_flags_beside_megatrons(tmp_path):
    job = jobs.run(tmp_path, "--help", ranks=1, forked=True, device=None)
    assert "--hotpath-device {cuda,cpu}" in job.output and "--num-layers" in job.output


def test_interleaved_stages_with_untied_embeddings_and_recomputation(tmp_path):
    flags = [*jobs.SMALL, "--num-layers", 4, "--pipeline-model-parallel-size", 2]
    flags += ["--untie-embeddings-and-output-weights", "--use-cpu-initialization"]
    flags += ["--num-layers-per-virtual-pipeline-stage", 1, "--position-embedding-type", "rope"]
    recompute = ["--recompute-granularity", "full", "--recompute-method", "uniform"]
    plain = jobs.probe(tmp_path / "a", *flags, "--hotpath-disable", "all")
    again = jobs.probe(tmp_path / "b", *flags, *recompute, "--recompute-num-layers", 1)
    assert jobs.numbers(again) == jobs.numbers(plain)  # so dropout drew the same masks twice


@pytest.mark.parametrize("version", [pytest.param("0.18.2", marks=pytest.mark.slow), None])
def test_context_parallel_ranks_get_their_share_of_a_blends_batch(tmp_path, version):
    script = [Path(__file__).with_name("split_batch.py")]
    job = jobs.run(tmp_path, script=script, core_version=version, forked=True)
    # Each takes one chunk from either end, which evens out causal attention's work.
    assert "[[0, 1, 6, 7]]" in job.outputs[0] and "[[2, 3, 4, 5]]" in job.outputs[1]


def refusal(folder, *flags, **options):
    job = jobs.run(folder, *flags, ranks=1, forked=True, check=False, **options)
    assert job.codes == [2] and "Traceback" not in job.output
    return job.output.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--fp8-format", "hybrid"], "--hotpath-device cpu"),
        (["--transformer-impl", "transformer_engine"], "--hotpath-device cpu"),
        (["--cuda-graph-impl", "local"], "--hotpath-device cpu"),
        (["--sft"], "--hotpath-device cpu"),
        (["--fim-data"], "-m megatron.hotpath.run"),
        (["--logits-load-dir", "teacher"], "-m megatron.hotpath.run"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, flags, advice):
    line = refusal(tmp_path, *jobs.SMALL, *flags)
    assert flags[0] in line and advice in line


def test_a_missing_dataset_is_named(tmp_path):
    flags = [flag for flag in jobs.SMALL if flag != "--mock-data"]
    assert "'gone.idx'" in refusal(tmp_path, *flags, "--data-path", "gone", "--split", "1,0,0")


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine without a GPU")
@pytest.mark.parametrize("script", [(jobs.SCRIPT,), (*LAUNCHER, OWN_SCRIPT)])
def test_no_gpu_is_one_line(tmp_path, script):
    line = refusal(tmp_path, *jobs.SMALL, script=script, device=None)
    assert "--hotpath-device cpu" in line and (tmp_path / "output-0.txt").read_text() == f"{line}\n"


def test_the_launcher_names_a_missing_script(tmp_path):
    assert "'gone.py'" in refusal(tmp_path, script=(*LAUNCHER, "gone.py"))


@pytest.mark.slow
def test_our_script_sends_an_old_core_to_the_launcher(tmp_path):
    assert "megatron.hotpath.run" in refusal(tmp_path, *jobs.SMALL, core_version="0.17.1")


@pytest.mark.slow
def test_the_patches_command_sees_the_core_that_shadows_the_wheel():
    env = jobs.environment(core_version="0.17.1", HOTPATH_DISABLE="call-info")
    command = [sys.executable, "-m", "megatron.hotpath", "patches", "--json"]
    found = json.loads(subprocess.run(command, env=env, capture_output=True, check=True).stdout)
    assert (found["format"], found["megatron"]["version"]) == (1, "0.17.1")
    states = {patch["name"]: patch["state"] for patch in found["patches"]}
    assert states["call-info"] == "disabled" and states["step-tail"] == "applied"
    assert "skipped" not in states.values()


def test_installing_after_megatrons_import_wraps_the_same_functions(tmp_path):
    script = Path(__file__).with_name("list_wrappers.py")
    for when in ("before", "after"):
        jobs.run(tmp_path, when, script=[script], ranks=1, forked=True)
    before, after = (json.loads((tmp_path / f"{w}.json").read_text()) for w in ("before", "after"))
    assert len(after["megatron.training.training:maybe_finalize_async_save"]) == 2
    # Functions that were decorated at import keep upstream's decorator, around our push and pop.
    assert after == {name: held for name, held in before.items() if "in_range" not in held[0]}
