"""Format 1 records of real CPU jobs on a loaded machine, with faults planted in some steps."""

import json
import shutil
from pathlib import Path

import pytest

from megatron.hotpath.commands import main


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    shutil.unpack_archive(Path(__file__).with_name("cases.tar.xz"), folder, filter="data")
    return folder


@pytest.fixture
def report(cases, capsys):
    def run(name, steps=None):
        assert main(["report", str(cases / name), "--json", *["--steps", steps] * bool(steps)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("name", "steps", "cause", "ranks", "said"),
    [
        ("rotating", None, "uneven_work", [], "No node is at fault"),  # simulated
        ("one_microbatch", None, "pipeline_bubble", [], "2 stages and 1 microbatch,"),
        ("slowing_loader", None, "data_wait", [0, 1], "It grows"),
        ("resumed", None, "checkpoint", [0, 1], "10,710 and 83 ms"),
        ("tp2_pp2", "26-50", "straggler", [1], "Rank 1"),
        ("tp2_pp2", "51-75", "straggler", [3], "Rank 3"),
        ("tp2_pp2", "76-100", "stage_imbalance", [2, 3], "stage 1"),
        ("many_faults", "31-60", "file_io", [1], "in the kernel"),
        ("many_faults", "121-170", "periodic_stall", [0, 1], "Every 10 steps"),
        ("many_faults", "171-220", "straggler", [0], "5 of 50 steps"),
        ("many_faults", "221-250", "cpu_contention", [1], "queued for a CPU core"),
        ("many_faults", "281-310", "file_io", [0, 1], "`other`"),
        ("many_faults", "311-370", "slowdown", [0, 1], "began at step 341"),
    ],
)
def test_what_was_planted_is_found(report, name, steps, cause, ranks, said):
    findings = report(name, steps)["findings"]
    blaming = [f for f in findings if f["cause"] == cause or f["cause"] != "pipeline_bubble"]
    assert [(f["cause"], f["ranks"]) for f in blaming] == [(cause, ranks)]
    assert said in blaming[0]["evidence"]


@pytest.mark.parametrize(("name", "steps"), [("many_faults", "1-30"), ("tp2_pp2", "1-25")])
def test_the_steps_before_any_fault_blame_nobody(report, name, steps):
    assert not [f for f in report(name, steps)["findings"] if f["cause"] != "pipeline_bubble"]


def test_a_record_that_ends_says_that_it_cannot_tell_why(report):
    ending = report("hung")["ending"]
    assert "ends after step 11" in ending and "cannot tell why" in ending


def test_the_gap_between_attempts_is_lost_time(report):
    found = report("resumed")
    assert found["seconds"]["between_attempts"] // 60 == 21 and found["goodput"] < 0.01
