"""ms-swift and verl fine-tune a tiny model, stock and with hotpath's line for each."""

import json
import re

import numpy
import pytest

from megatron.hotpath.analysis.sources.records.reader import load_run
from tests import asking, frameworks
from tests.frameworks import SAVE_EVERY, STEPS
from tests.gpu_tests import gpu
from tests.printed import audit

SETTINGS = {"HOTPATH_DIR": "record", "HOTPATH_AUDIT_STEPS": 3}
# For each framework, some functions of its own that wait in every step.
OWN_WAITS = {
    "swift": {
        "swift/megatron/trainers/base.py": "BaseMegatronTrainer._aggregated_metrics",
        "swift/megatron/utils/parallel_utils.py": "logical_and_across_model_parallel_group",
    },
    "verl": {
        "verl/models/mcore/util.py": "preprocess_thd_engine",
        "verl/utils/megatron_utils.py": "offload_megatron_model_to_cpu",
    },
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    gpu.need("engine")
    return frameworks.make_model_and_data(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module", params=["swift", "verl"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def stock(name, tiny, tmp_path_factory):
    return getattr(frameworks, name)(tmp_path_factory.mktemp(f"stock-{name}"), tiny)


@pytest.fixture(scope="module")
def ours(name, tiny, tmp_path_factory):
    folder, way_in = tmp_path_factory.mktemp(name), "megatron.hotpath.auto"
    if name == "verl":
        return frameworks.verl(folder, tiny, VERL_USE_EXTERNAL_MODULES=way_in, **SETTINGS)
    (folder / "plugin.py").write_text(f"import {way_in}\n")
    return frameworks.swift(folder, tiny, "--external_plugins", "plugin.py", **SETTINGS)


def test_the_losses_and_norms_are_stocks(stock, ours):
    assert ours.metrics == stock.metrics and len(stock.metrics) == STEPS
    assert ours.metrics[-1][0] < ours.metrics[0][0]
    assert "[hotpath]" not in stock.output
    assert not re.findall(r"\[hotpath\] warning.*", ours.output)


def test_the_record_has_each_step_and_the_job_is_finished(name, ours):
    (file,) = (ours.folder / "record").glob("rank-*.jsonl")
    start, *lines = map(json.loads, file.read_text().splitlines())
    assert start["loop"] == name
    assert [line["step"] for line in lines if line["kind"] == "step"] == [*range(1, STEPS + 1)]
    assert asking.document("status", file.parent)["state"] == "finished"


def test_saves_and_offloading_are_in_the_steps_that_follow(name, ours):
    record = load_run(ours.folder / "record")

    def steps_with(phase):
        return [step for step, ms in zip(record.steps, record.host_ms[phase][0], strict=True) if ms]

    assert steps_with("checkpoint") == [SAVE_EVERY + 1]
    assert steps_with("offload") == (list(record.steps) if name == "verl" else [])


def test_the_report_gives_saves_and_offloading_their_shares(name, ours):
    report = asking.document("report", ours.folder / "record")
    assert (report["loop"], report["steps"], report["warnings"]) == (name, STEPS, [])
    assert report["shares"]["saves"] > 0 and (report["shares"]["offload"] > 0) == (name == "verl")
    assert report["budget"]["checkpoint"] == pytest.approx(
        report["phases"]["checkpoint"]["ms"], abs=0.01
    )


def test_the_report_blames_no_other_cause_for_the_time_between_steps(ours):
    """A busy machine makes the steps differ, and the report may rightly list that difference."""
    findings = asking.document("report", ours.folder / "record")["findings"]
    costs = {each["cause"]: each["ms_per_step"] for each in findings}
    host_ms = load_run(ours.folder / "record").host_ms
    training_ms = sum(host_ms[phase] for phase in ("forward", "backward", "grad_sync", "optimizer"))
    assert "gc" not in costs
    assert costs.get("file_io", 0) + costs.get("unexplained", 0) <= numpy.ptp(training_ms)


def test_the_audit_lists_the_frameworks_own_waits_by_line(name, ours):
    last_frames = "\n".join(site.splitlines()[-1] for site in audit(ours, "host waits"))
    for file, function in OWN_WAITS[name].items():
        assert re.search(rf"\b{file}:\d+ in {function}$", last_frames, re.MULTILINE)
    assert "simgpu" not in last_frames
