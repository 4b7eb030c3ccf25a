"""Megatron Bridge on two ranks, with Transformer Engine."""

import gzip
import json
import re
import sys
from pathlib import Path

import pytest

from megatron.hotpath.analysis.sources.records.reader import load_run
from megatron.hotpath.commands import main
from tests import asking, bridge, causes, jobs, production, simgpu, venvs
from tests.gpu_tests import gpu
from tests.printed import audit, scalars, tables

SCRIPT = Path(__file__).with_name("planted_bridge.py")
CHANGES = {
    "train": {"train_iters": 12, "exit_duration_in_mins": 60},
    "validation": {"eval_interval": 12},
    "logger": {"log_interval": 6, "tensorboard_dir": "tb", "log_timers_to_tensorboard": True},
    "optimizer": {"clip_grad": 0.05, "overlap_param_gather": False},
    # With values, an overlapped collective blocks in its launch, which would count as own time.
    "ddp": {"overlap_grad_reduce": False, "overlap_param_gather": False},
    "checkpoint": {"save": "saved", "save_interval": 9},
}


def path(*first):
    return simgpu.in_front("PYTHONPATH", *first, bridge.path(), jobs.core("0.21.0"), jobs.ROOT)


def run(folder, *flags, changes=CHANGES, ranks=2, check=True, first=(), **env):
    env |= {"CHANGES": json.dumps(changes), "PYTHONPATH": path(*first)}
    # Not forked, since Bridge needs another version of transformers than the fork server has.
    options = {"layers": "engine", "ranks": ranks, "check": check, "forked": False}
    return gpu.probe(folder, *flags, script=SCRIPT, env=env, **options)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return run(tmp_path_factory.mktemp("stock"), *gpu.STOCK)


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    return run(tmp_path_factory.mktemp("patched"), "--hotpath-audit-steps", 11, SLOW_RANK=1)


def test_it_has_stocks_losses_and_one_wait(stock, patched):
    assert jobs.numbers(patched) == jobs.numbers(stock) and len(stock.steps[0]) == 12
    assert patched.losses == stock.losses != {}
    for before, after in zip(stock.steps, patched.steps, strict=True):
        assert before[3]["runtime_waits"] > 10
        assert (after[3]["runtime_waits"], after[3]["waits"]) == (1, {gpu.GATE: 1})
        assert after[3]["file_calls"] == 0


def test_the_production_settings_ride_on_the_one_read(tmp_path):
    logger = {"log_interval": 4, "tensorboard_dir": "tb", "wandb_save_dir": "wandb"}
    logger |= {"wandb_project": "p", "wandb_exp_name": "e", "log_params_norm": True}
    logger |= {"log_timers_to_tensorboard": True, "log_memory_to_tensorboard": True}
    changes = {
        "train": {"train_iters": 6, "exit_duration_in_mins": 60, "exit_signal_handler": True},
        "logger": logger,
        "optimizer": {"log_num_zeros_in_grad": True},
    }
    options = {"changes": changes, "ranks": 1, **production.environment(tmp_path)}
    stock, patched = run(tmp_path / "a", *gpu.STOCK, **options), run(tmp_path / "b", **options)
    theirs, ours = map(production.logged, (stock, patched))
    assert (
        ours["log"] == theirs["log"]
        and ours["tensorboard"].items() >= theirs["tensorboard"].items()
    )
    for before, after in zip(theirs["wandb"], ours["wandb"], strict=True):
        assert (
            after.items() >= before.items() and "params-norm" in before
        )  # and the script's timers
    assert patched.steps[0][2]["runtime_waits"] == 1
    assert [step for step, _ in scalars(patched, ours=True)["hotpath/goodput"]] == [4, 6]
    rows = production.wandb_history(patched)
    assert [row["_step"] for row in rows if "hotpath/step_ms" in row] == ["4"]


def test_every_patch_applies_and_works(patched):
    said = [line for line in patched.output.splitlines() if line.startswith("[hotpath]")]
    assert not [
        line for line in said if "skipped" in line or "warning" in line or "without" in line
    ]


def test_timers_print_and_the_audit_lists_the_gate(stock, patched):
    assert {"mine", "my-region"} <= tables(patched)["1-6"].keys() and not tables(stock)
    (gate,) = audit(patched, "host waits")
    assert "phase gate | ranks 0-1" in gate and "file calls: none" in patched.output


def test_the_report_names_the_straggler(patched, capsys):
    assert main(["report", str(patched.folder / "tb"), "--steps", "3-8", "--json"]) == 0
    first = json.loads(capsys.readouterr().out)["findings"][0]
    assert (first["cause"], first["ranks"]) == ("straggler", [1])
    result = causes.report(patched.folder / "tb")
    assert result["start_up"].keys() >= {
        "imports",
        "rendezvous",
        "kernels",
        "model",
        "dataset_index",
    }
    assert result["save"].keys() >= {"state", "write"} and not result["seconds"]["skipped_updates"]
    record = load_run(patched.folder / "tb")
    assert (record.counts["tokens"] > 0).all() and (record.counts["mega_operations"] > 0).all()
    for phase, step in (("checkpoint", 9), ("evaluation", 12)):
        assert (record.host_ms[phase][0] > 0).tolist() == [s == step for s in record.steps]


def test_a_resumed_run_continues_stocks_and_profiles_the_steps_that_it_names(stock, tmp_path):
    changes = CHANGES | {
        "checkpoint": {"load": str(stock.folder / "saved"), "ckpt_step": 9},
        "profiling": {
            "use_pytorch_profiler": True,
            "profile_step_start": 10,
            "profile_step_end": 11,
        },
    }
    resumed = run(tmp_path, changes=changes, CALLBACK=1)
    seen = re.findall(r"norm in a callback: ([\d.]+)", resumed.outputs[0])
    assert list(map(float, seen)) == [step["grad_norm"] for step in stock.steps[0][9:]]
    assert jobs.numbers(resumed) == [steps[9:] for steps in jobs.numbers(stock)]
    trace = json.loads(gzip.decompress((tmp_path / "torch_profile/rank-0.json.gz").read_bytes()))
    labels = {event["name"] for event in trace["traceEvents"] if "ProfilerStep" in event["name"]}
    assert labels == {"ProfilerStep#10"}


def test_a_graph_of_the_whole_iteration_keeps_its_checks(tmp_path):
    graph = {"model": {"cuda_graph_impl": "full_iteration"}, "rng": {"te_rng_tracker": True}}
    changes = graph | {"train": {"train_iters": 7}, "logger": {"log_interval": 100}}
    job = run(tmp_path, changes=changes, ranks=1, check=False, NAN_IN_STEP=7)
    assert job.steps[0][5]["runtime_waits"] == 1 and len(job.steps[0]) == 7
    assert job.codes == [1] and "NaN in local forward loss" in job.output


def test_a_nan_is_traced_although_reruns_are_disabled(tmp_path):
    changes = {"train": {"train_iters": 3}, "logger": {"tensorboard_dir": "tb"}}
    job = run(tmp_path, changes=changes, ranks=1, check=False, NAN_IN_STEP=3)
    failure = asking.failure(tmp_path / "tb")
    assert (job.codes, failure["step"], failure["where"]) == ([1], 3, "the loss function")
    assert failure["nan"]["samples"] and [row["step"] for row in failure["nan"]["history"]] == [
        1,
        2,
    ]


def test_the_patches_command_surveys_both_loops():
    gpu.need("engine")
    env = jobs.environment("cuda", PYTHONPATH=path())
    done = venvs.run(sys.executable, "-m", "megatron.hotpath", "patches", "--json", env=env)
    found = json.loads(done.stdout)
    assert (found["hosts"], found["warnings"]) == (["Megatron-LM", "Megatron Bridge"], [])


def test_the_example_in_the_docs(tmp_path):
    gpu.need("engine", ranks=2)
    (example,) = re.findall(r"```sh\n(.*?)```", (jobs.ROOT / "docs/bridge.md").read_text(), re.S)
    example = example.replace("torchrun", f"torchrun --master-port {jobs.free_port()}")
    (tmp_path / "examples").symlink_to(jobs.ROOT / "examples")
    env = jobs.environment("cuda", PYTHONPATH=path(), SIMGPU_VALUES=1)
    env["PATH"] = simgpu.in_front("PATH", Path(sys.executable).parent)
    done = venvs.run("bash", "-ec", example, cwd=tmp_path, env=env)
    assert "[hotpath] host waits: 1\n" in done.stdout and "Step report for" in done.stdout
