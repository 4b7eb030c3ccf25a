"""`hotpath status --prometheus`, read back with Prometheus's own parser."""

import io
import json
import os
import pickle
import re
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from megatron.hotpath.commands import main
from megatron.hotpath.formats.pulse import Failure
from megatron.hotpath.formats.record import file_name
from tests import jobs, pulses, records
from tests.unit_tests.liveness.test_dumps import CASES

STATES = ("starting", "running", "stalled", "hung", "finished", "stopped")


@pytest.fixture
def scrape(capsys):
    """Return (metric, the values of its labels but `run`...) -> value."""

    def run(folder, *flags, code=0):
        assert main(["status", str(folder), "--prometheus", *flags]) == code
        families = list(text_string_to_metric_families(capsys.readouterr().out))
        assert all(family.type == "gauge" and family.documentation for family in families)
        samples = [sample for family in families for sample in family.samples]
        (run.label,) = {sample.labels.pop("run") for sample in samples}
        found = {(s.name.removeprefix("hotpath_"), *s.labels.values()): s.value for s in samples}
        assert len(found) == len(samples) and all(s.timestamp is None for s in samples)
        return found

    return run


def running(folder, ranks=4):
    return pulses.write(folder, [pulses.one(rank, ranks, idle=0) for rank in range(ranks)])


def counts(rank, step):
    return {"tokens": 1 << 20, "mega_operations": 2 * 10**9, "allocated_bytes": (1 + rank) << 30}


def attempt(folder, steps, time=2000.0, mark=None, fault=counts, **start):
    """Append an attempt. The heartbeats' job started at time 1000."""
    part = records.write(folder / "part", fault, steps=steps, time=time, start=start)
    for path in part.iterdir():
        lines = [json.loads(line) | {"mark": mark} for line in path.read_text().splitlines()]
        with open(folder / path.name, "a") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)
        path.unlink()


def test_the_figures_are_the_reports_for_the_same_steps(tmp_path, scrape, capsys):
    def slows_and_saves(rank, step):
        return counts(rank, step) | {"forward": 200 * (step > 22), "checkpoint": 900 * (step == 30)}

    attempt(running(tmp_path), range(1, 43), fault=slows_and_saves, gpu="NVIDIA H100 80GB HBM3")
    found = scrape(tmp_path)
    main(["report", str(tmp_path), "--json", "--steps", "23-42"])
    report = json.loads(capsys.readouterr().out)
    assert [state for state in STATES if found["state", state]] == ["running"]
    assert (found["step",], found["train_iters",], found["ranks",]) == (12, 42, 4)
    assert found["mfu_ratio",] == pytest.approx(report["mfu"], rel=1e-3)
    assert found["tokens_per_second",] == pytest.approx(report["tokens_per_second"], rel=1e-3)
    assert found["phase_seconds", "forward"] == pytest.approx(0.5, rel=0.01)
    assert found["wait_seconds", "grad_sync"] == found["phase_seconds", "grad_sync"] > 0
    assert found["memory_bytes", "gpu_peak_allocated"] == 4 << 30
    manual = (jobs.ROOT / "docs/dashboards.md").read_text()
    assert {name for name, *_ in found} <= set(re.findall(r"`hotpath_(\w+)", manual))


@pytest.mark.parametrize("marks", [(None, None, None), (7, 8, 9)], ids=["format 1", "marked"])
def test_a_long_record_is_read_by_its_last_attempt(tmp_path, scrape, monkeypatch, marks):
    running(tmp_path)
    attempt(tmp_path, range(1, 9), 10.0, marks[0], gpu="A100")
    attempt(tmp_path, range(9, 19), 100.0, marks[1], gpu="A100")
    path = tmp_path / file_name(0)
    path.write_bytes((text := path.read_bytes()) + text.splitlines(True)[-1] * 20_000)
    assert ("step_seconds",) not in scrape(tmp_path)  # those are an earlier attempt's

    attempt(tmp_path, range(19, 49), 2000.0, marks[2], gpu="B200")
    path.write_bytes((text := path.read_bytes()) + text.splitlines(True)[-1] * 20_000 + b'\0{"ki')
    read = []

    class Counting(io.FileIO):
        def readinto(self, buffer):
            read.append(super().readinto(buffer))
            return read[-1]

    def counting(self, *args, _open=Path.open, **kwargs):
        return io.BufferedReader(Counting(self)) if self == path else _open(self, *args, **kwargs)

    monkeypatch.setattr(Path, "open", counting)
    found = scrape(tmp_path)
    assert found["mfu_ratio",] == pytest.approx(found["flops_per_gpu",] / 2250e12)
    assert 0 < sum(read) < path.stat().st_size / 10


@pytest.mark.parametrize("damage", [b"", b"\xff\xfe" * 9, b"[" * 10**5, b'{"kind":"start"}\n'])
def test_a_damaged_record_leaves_the_state(tmp_path, scrape, damage):
    (running(tmp_path) / file_name(0)).write_bytes(damage)
    os.mkfifo(tmp_path / file_name(1))
    found = scrape(tmp_path)
    assert found["state", "running"] == 1 and ("step_seconds",) not in found


def test_a_large_hang_has_few_series(tmp_path, scrape):
    ranks, later = 4096, time.time()
    heartbeats = [pulses.one(r, ranks, waits=r % 8 != 3, idle=900) for r in range(ranks)]
    for each in heartbeats:
        each.time = later
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: later)  # so that slow writing leaves them fresh
        found = scrape(pulses.write(tmp_path, heartbeats), "--fail-on", "stalled", code=3)
    assert (found["state", "hung"], found["failure", "hang"], found["failure", "nan"]) == (1, 1, 0)
    assert found["culprit_ranks",] == 512 and len(found) < 50
    assert ("culprit_info", "3", "node-0", "forward", "/project/model.py:7 in doze") in found


def test_flight_recorder_dumps_give_the_state_and_the_culprit(tmp_path, scrape):
    for rank, dump in enumerate(CASES["has not begun it"][0]):
        (tmp_path / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(dump))
    found = scrape(tmp_path)
    assert found["state", "hung"] == found["culprit_info", "2"] == 1 and ("ranks",) not in found


def test_users_text_stays_text(tmp_path, scrape):
    odd = 'a"} 1\nhotpath_step{x="\\n \\'
    folder = tmp_path / os.fsdecode(odd.encode() + b"\xff")
    failure = Failure(
        "ValueError: no", 12, "forward", time.time(), [f"/é{odd}\x1b.py:1 in f"], False
    )
    dead = pulses.one(0, 1, idle=0, hostname=odd, failure=failure, ending="exception")
    found = scrape(pulses.write(folder, [dead]))
    assert scrape.label == f"{tmp_path}/{odd}\\udcff"
    assert found["culprit_info", "0", odd, "forward", f"/é{odd}\\x1b.py:1 in f"] == 1
    assert (found["state", "stopped"], found["failure", "error"]) == (1, 1)


def test_two_jobs_with_one_relative_name_share_no_series(tmp_path, scrape, monkeypatch):
    for name in "ab":
        monkeypatch.chdir(running(tmp_path / name / "hotpath").parent)
        scrape(".")
        assert scrape.label == str(tmp_path / name / "hotpath")


@pytest.mark.parametrize("flag", ["--json", "--follow"])
def test_flags_that_conflict(tmp_path, capsys, flag):
    assert main(["status", str(running(tmp_path)), "--prometheus", flag]) == 2
    printed = capsys.readouterr()
    assert not printed.out and flag in printed.err
