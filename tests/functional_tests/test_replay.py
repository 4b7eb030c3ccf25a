"""Real jobs with planted work: what the record keeps of each pass, and what the replay predicts."""

import json

import numpy as np
import pytest

from megatron.hotpath.analysis.sources.records.reader import load_run
from megatron.hotpath.commands import main
from megatron.hotpath.storage.workload import recorded_compute_ms
from tests import jobs
from tests.comparing import PP, STOCK
from tests.hanging import look, wait_until
from tests.traces import run_json

pytestmark = [pytest.mark.slow, pytest.mark.full]

SCRIPT = jobs.ROOT / "tests/functional_tests/planted_work.py"
FLAGS = [*jobs.MODEL, *jobs.MOCK, "--num-layers", 4, "--hidden-size", 16, "--seq-length", 16]
SLACK = 0.4  # for a busy machine. On an idle one, predictions are within a few percent


def train(folder, *flags, layer_ms=30, slow=(), env=None, **options):
    env = {"LAYER_MS": layer_ms, "SLOW": json.dumps(slow), **(env or {})}
    flags = [*FLAGS, "--train-iters", 7, "--hotpath-dir", "run", *flags]
    return jobs.run(folder, *flags, script=[SCRIPT], env=env, forked=True, **options)


@pytest.fixture
def ask(capsys):
    def run(verb, job, *flags):
        assert main([verb, str(job / "run"), *map(str, flags), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_what_is_predicted_for_a_pipeline_is_then_measured(tmp_path, ask):
    def stages(name, first, *flags):
        flags = [*PP, "--decoder-first-pipeline-num-layers", first, *flags]
        train(tmp_path / name, *flags, layer_ms=50)
        # The fastest step is the one that other work on the machine disturbed least.
        fastest = load_run(tmp_path / name / "run").ordinary_ms.mean(axis=0).min()
        return ask("report", tmp_path / name) | {"ms": fastest}

    now = stages("now", 1)
    assert (now["findings"][0]["cause"], now["findings"][0]["ranks"]) == ("stage_imbalance", [1])
    gains = {each["change"]: each["gain_ms"] for each in now["predictions"]}
    even = stages("even", 2)
    assert gains["move_layer"] == pytest.approx(now["ms"] - even["ms"], rel=SLACK)
    assert even["findings"][0]["cause"] == "pipeline_bubble"
    gains = {each["change"]: each["gain_ms"] for each in even["predictions"]}
    twice = stages("twice", 2, "--global-batch-size", 16)
    assert gains["microbatches"] == pytest.approx(even["ms"] - twice["ms"] / 2, rel=SLACK)


def test_a_jobs_record_and_its_traces_name_the_same_straggler(tmp_path, ask, capsys):
    flags = [*PP, "--train-iters", 9, "--global-batch-size", 16, "--tensorboard-dir", "tb"]
    flags += ["--profile", "--use-pytorch-profiler", "--profile-ranks", 0, 1, 2, 3]
    flags += ["--profile-step-start", 3, "--profile-step-end", 8]
    train(tmp_path, *flags, ranks=4, slow=[[1, None, 0, 9, 2.5]])
    recorded = ask("report", tmp_path)["findings"][0]
    traced = run_json(capsys, tmp_path / "tb")["findings"][0]
    assert [(each["cause"], each["ranks"]) for each in (recorded, traced)] == [
        ("straggler", [1])
    ] * 2
    assert traced["ms_per_step"] == pytest.approx(recorded["ms_per_step"], rel=SLACK)


def test_a_stragglers_cost_is_what_its_going_gains(tmp_path, ask):
    flags = [*PP, "--train-iters", 12, "--global-batch-size", 16]
    train(tmp_path, *flags, ranks=4, slow=[[1, None, 3, 7, 2.5]])
    slow, well = (ask("report", tmp_path, "--steps", steps) for steps in ("3-7", "8-12"))
    first = slow["findings"][0]
    assert (first["cause"], first["ranks"]) == ("straggler", [1])
    gain = slow["mean_step_ms"] - well["mean_step_ms"]
    assert first["ms_per_step"] == pytest.approx(gain, rel=SLACK)


def test_virtual_stages_are_recorded_by_chunk_and_no_secret_is(tmp_path, ask):
    flags = [*PP, "--num-virtual-stages-per-pipeline-rank", 2, "--wandb-entity", "hush-hush"]
    env = {"NCCL_ALGO": "Ring", "NCCL_API_KEY": "hush-hush"}
    train(
        tmp_path, *flags, "--hotpath-audit-steps", 3, layer_ms=10, slow=[[0, 3, 0, 9, 6]], env=env
    )
    run = load_run(tmp_path / "run")
    assert (run.counts["microbatches"] == 4).all() and run.watched == [3, 4]
    assert recorded_compute_ms(tmp_path / "run") == pytest.approx(run.step_ms / 4, rel=0.2)
    ms = np.median(run.batches[0].passes, axis=-1).reshape(2, 2, 4, 2)  # layer 3: chunk 1, rank 0
    assert (ms[:, 1, :, 0] > 2 * ms[:, 0, :, 0]).all()
    report = ask("report", tmp_path)
    assert abs(report["budget"]["unexplained"]) < 0.15 * report["mean_step_ms"]
    assert report["tokens_per_second"] == pytest.approx(8 * 16e3 / report["mean_step_ms"], rel=0.01)
    start = run.starts[0]
    assert (start.settings["num_layers"], start.environment["NCCL_ALGO"]) == (4, "Ring")
    assert "hush" not in (tmp_path / "run/rank-00000.jsonl").read_text()


def test_a_capture_gives_each_layers_time_and_changes_no_loss(tmp_path, ask):
    def capture(processes):
        wait_until(lambda: look(tmp_path).get("step_ms"))
        found.update(ask("capture", tmp_path, "modules"))
        return wait_until(lambda: look(tmp_path)["step"] > found["steps"][-1] + 2)

    found, flags = {}, ["--train-iters", 2000, "--num-experts", 2, "--disable-bias-linear"]
    job = train(tmp_path, *flags, slow=[[None, 2, 0, 2000, 3]], meanwhile=capture)
    parts = {(each["layer"], each["part"]): each for each in found["answers"][1]["modules"]}
    for layer, planted in enumerate([60, 180, 60, 60], 1):
        assert planted < parts[layer, "attention"]["forward_ms"] < planted + 60
        assert 2 * planted < parts[layer, "attention"]["backward_ms"] < 2 * planted + 60
        assert 0 < parts[layer, "experts"]["backward_ms"] < 60
        assert parts[layer, "attention"]["activation_bytes"] > 2 * 4 * 16 * 16 * 4  # its scores
    assert set(found["steps"]) < set(ask("report", tmp_path)["watched_steps"])
    last = ["--exit-interval", max(job.losses)]
    assert job.losses == jobs.run(tmp_path / "s", *FLAGS, *flags, *last, *STOCK, forked=True).losses
