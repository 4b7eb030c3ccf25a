"""Real traces from several profilers and vendors. They are not ours to ship, so these may skip."""

import csv
from pathlib import Path

import pytest

from tests.traces import NODE, blamed, run_json

TRACES = Path(__file__).resolve().parents[5] / "shared" / "traces"
if not TRACES.is_dir():
    pytest.skip(f"{TRACES} is absent", allow_module_level=True)

ROWS = list(csv.DictReader((TRACES / "expected.tsv").read_text().splitlines(), delimiter="\t"))
# In the last two, the GPU has nothing queued for 31% and 48% of a step.
CAUSES = {"num_workers_0": "data_wait", "df_index": "launch_bound", "nccl_data": "launch_bound"}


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
    assert causes == {cause for name, cause in CAUSES.items() if name in row["file"]}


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
    assert blamed(run_json(capsys, TRACES / "param/dlrm_8rank")) == [("straggler", [7])]


def test_two_ranks_of_128_blame_neither(capsys):
    result = run_json(capsys, TRACES / "hta/trace_filter")
    assert blamed(result) == [("exposed_comm", [0, 1])]
    assert any("2 of the job's 128 ranks" in warning for warning in result["warnings"])


def test_a_tensor_parallel_straggler(capsys):
    result = run_json(capsys, TRACES.parent / "public/megatron-tp2")
    assert blamed(result) == [("straggler", [0])]
    assert result["findings"][0]["ms_per_step"] == pytest.approx(48, rel=0.05)


@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("before", [299848.8, 273817.8, 298661.6, 267275.9]),
        ("after", [299251.2, 240108.7, 299269.4, 254000.8]),
    ],
)
def test_real_nsight_exports(capsys, name, figures):
    ranks = run_json(capsys, TRACES.parent / f"public/nsys-ai/mfu_2gpu_{name}.sqlite")["ranks"]
    found = [rank["device"][key] for rank in ranks for key in ("span_us", "busy_us")]
    assert found == pytest.approx(figures, abs=0.1)
