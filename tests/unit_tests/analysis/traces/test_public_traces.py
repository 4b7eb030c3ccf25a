"""Real traces from several profilers and vendors. They are not ours to ship, so these may skip."""

import csv
from pathlib import Path

import pytest

from tests.unit_tests.analysis.traces.builders import NODE, blamed, run_json

TRACES = Path(__file__).resolve().parents[5] / "shared" / "traces"
if not TRACES.is_dir():
    pytest.skip(f"{TRACES} is absent", allow_module_level=True)

ROWS = list(csv.DictReader((TRACES / "expected.tsv").read_text().splitlines(), delimiter="\t"))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["file"])
def test_device_figures_and_no_false_alarm(capsys, row):
    result = run_json(capsys, TRACES / row["file"])
    device = result["ranks"][0]["device"]
    if row["span_us"]:
        for key in ("span_us", "busy_us", "exposed_comm_us"):
            assert device[key] == pytest.approx(float(row[key]), abs=3)
    else:
        assert device is None
    causes = {cause for cause, _ in blamed(result)} - {"exposed_comm"}
    assert causes == ({"data_wait"} if "num_workers_0" in row["file"] else set())


def test_the_stat_in_megatrons_backward_pass(capsys):
    result = run_json(capsys, TRACES / "megatron_stat")
    assert blamed(result) == [("file_io", [0, 1])]
    assert "call-info" in result["findings"][0]["advice"]
    for rank in result["ranks"]:
        backward, loss = rank["file_calls"]
        assert (backward["call"], backward["count"], backward["phase"]) == ("stat", 16, "backward")
        assert backward["stack"][0] == NODE
        assert any("check_grads" in frame for frame in backward["stack"])
        assert (loss["call"], loss["count"], loss["phase"]) == ("stat", 4, "forward")
    opened = result["ranks"][1]["background_file_calls"][0]
    assert (opened["call"], opened["count"]) == ("open", 26)


def test_the_last_of_eight_ranks_is_named(capsys):
    findings = blamed(run_json(capsys, TRACES / "param/dlrm_8rank"))
    assert findings[0] == ("straggler", [7])
    assert {cause for cause, _ in findings} == {"straggler", "exposed_comm"}


def test_two_ranks_of_128_blame_neither(capsys):
    result = run_json(capsys, TRACES / "hta/trace_filter")
    assert blamed(result) == [("exposed_comm", [0, 1])]
    assert any("2 of the job's 128 ranks" in warning for warning in result["warnings"])
