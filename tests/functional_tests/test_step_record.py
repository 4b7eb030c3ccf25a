"""Faults planted in real two-rank jobs, and what `hotpath report` makes of their records."""

import json
import shutil
import statistics
from pathlib import Path

import pytest

from megatron.hotpath.analysis.sources.records.reader import load_run
from megatron.hotpath.commands import main
from tests import jobs

SCRIPT = Path(__file__).with_name("planted_faults.py")
CLEAN = "3-22"
# One job holds them all, since starting it costs more than its steps: rank, first and last step.
FAULTS = {"sleep": [1, 23, 27], "gc": [0, 28, 32], "loader": [1, 33, 37], "read": [0, 38, 42]}
LAST = 44
FLAGS = [
    *jobs.MODEL,
    *jobs.MOCK,
    *jobs.OVERLAP,
    "--ddp-bucket-size",
    10000,
    "--ckpt-format",
    "torch",
]
FLAGS += ["--train-iters", LAST + 3]


def train(folder, faults, *flags, as_on_a_gpu=False):
    env = {"FAULTS": json.dumps(faults), "AS_ON_A_GPU": "1" * as_on_a_gpu}
    return jobs.run(folder, *flags, script=[SCRIPT], env=env, forked=True)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    flags = ["--tensorboard-dir", "tb", "--save", "saved", "--save-interval", LAST]
    flags += ["--exit-interval", LAST, "--eval-interval", LAST - 1, "--eval-iters", 1]
    return train(tmp_path_factory.mktemp("faults"), FAULTS, *FLAGS, *flags)


@pytest.fixture
def report(capsys):
    def run(folder, *flags):
        assert main(["report", str(folder), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def assert_found_first(report, job, name, fault, cause):
    rank, first, last = fault
    planted = json.loads((job.folder / f"planted-{rank}.json").read_text())[name]
    assert len(planted) == last - first + 1
    finding = report(job.folder / "tb", "--steps", f"{first}-{last}")["findings"][0]
    assert (finding["cause"], finding["ranks"]) == (cause, [rank])
    assert finding["ms_per_step"] == pytest.approx(statistics.mean(planted.values()), rel=0.25)
    return finding


@pytest.mark.parametrize(
    ("name", "cause"),
    [("sleep", "straggler"), ("gc", "gc"), ("loader", "data_wait"), ("read", "file_io")],
)
def test_first_finding_names_the_fault(report, job, name, cause):
    assert_found_first(report, job, name, FAULTS[name], cause)


def test_faults_that_come_and_go_are_all_found_in_the_whole_run(report, job):
    found = {f["cause"]: f["ranks"] for f in report(job.folder / "tb")["findings"]}
    for cause, rank in (("straggler", 1), ("gc", 0), ("data_wait", 1), ("file_io", 0)):
        assert rank in found[cause], cause


def test_clean_steps_blame_no_rank(report, job):
    result = report(job.folder / "tb", "--steps", CLEAN)
    assert (result["steps"], result["ranks"]) == (20, 2)
    # Another test may really be taking one rank's core.
    assert {f["cause"] for f in result["findings"]} <= {"cpu_contention", "unexplained"}


def test_each_phase_is_recorded_in_the_steps_that_have_it(job):
    run = load_run(job.folder / "tb")
    assert (run.warm_up, run.steps) == ([1, 2], list(range(3, LAST + 1)))
    for phase in ("data", "forward", "backward", "grad_sync", "gate", "optimizer", "logging"):
        assert (run.phase_ms[phase] > 0).all(), phase
    for phase, step in (("evaluation", LAST - 1), ("checkpoint", LAST)):
        assert (run.phase_ms[phase] > 0).tolist() == [[s == step for s in run.steps]] * 2
    assert (run.counts["microbatches"] == 2).all()
    assert (run.wait_ms["forward"][:, 0] > 0).all()  # the parameter gather
    assert "hotpath report tb/hotpath" in job.outputs[0]


def test_losses_are_those_of_stock_megatron(job, tmp_path):
    stock = jobs.run(
        tmp_path, *FLAGS, "--exit-interval", 5, "--hotpath-disable", "all", forked=True
    )
    assert len(stock.losses) == 5
    assert stock.losses.items() <= job.losses.items()


def test_resumed_job_adds_to_the_record_and_a_full_disk_costs_one_warning(job, tmp_path, report):
    record = shutil.copytree(job.folder / "tb" / "hotpath", tmp_path / "record")
    (record / "rank-00001.jsonl").unlink()
    (record / "rank-00001.jsonl").symlink_to("/dev/full")
    flags = ["--load", job.folder / "saved", "--hotpath-dir", record]
    resumed = jobs.run(tmp_path, *FLAGS, *flags, forked=True)
    assert sorted(resumed.losses) == [LAST + 1, LAST + 2, LAST + 3]
    assert [text.count("No space left on device") for text in resumed.outputs] == [0, 1]
    result = report(record)
    assert (result["steps"], result["warm_up_steps"]) == (LAST + 3, [1, 2, LAST + 1, LAST + 2])
    assert any("rank 1 is missing" in warning for warning in result["warnings"])


@pytest.mark.parametrize(
    ("split", "as_on_a_gpu"),
    [
        (["--tensor-model-parallel-size", 2], False),
        (["--tensor-model-parallel-size", 2], True),  # where a group's waits are only sampled
        (["--expert-model-parallel-size", 2, "--num-experts", 2, "--disable-bias-linear"], True),
    ],
)
def test_the_slow_member_of_a_group_is_named(report, tmp_path, split, as_on_a_gpu):
    fault, tensor = [1, 3, 14], "tensor" in split[0]
    flags = [*jobs.MODEL, *jobs.MOCK, *split, "--train-iters", 14, "--tensorboard-dir", "tb"]
    flags += ["--global-batch-size", 4 if tensor else 8]
    job = train(tmp_path, {"sleep": fault}, *flags, as_on_a_gpu=as_on_a_gpu)
    assert load_run(tmp_path / "tb").on_device == as_on_a_gpu
    assert_found_first(report, job, "sleep", fault, "straggler")
