"""Exports with the tables and columns of Nsight Systems' schema 3."""

import contextlib
import json
import os
import pickle
import shlex
import sqlite3

import pytest

from megatron.hotpath.analysis.sources.nsight import events, spill
from megatron.hotpath.commands import main
from megatron.hotpath.formats.phases import Phase
from tests.traces import ALL_REDUCE, TraceBuilder, blamed, run_json

KERNEL, RUNTIME = "CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_RUNTIME"
TABLES = {
    KERNEL: "start, end, globalPid, correlationId, demangledName",
    RUNTIME: "start, end, globalTid, correlationId, nameId",
    "NVTX_EVENTS": "start, end, globalTid, eventType, text",
    "OSRT_API": "start, end, globalTid, nameId",
    "StringIds": "id INTEGER PRIMARY KEY, value",
    "META_DATA_CAPTURE": "name, value",
}
BRIDGE = "megatron.bridge.training.train"
OURS = Phase.ITERATION.value, Phase.BACKWARD.value, Phase.OPTIMIZER.value


def export(path, traces, **environment):
    rows, strings = {table: [] for table in TABLES}, {}
    for process, trace in enumerate(traces, 500):
        for event in reversed(trace.events):  # an export's rows are in no order
            start, kind, name = (event["ts"] - trace.clock + 10) * 1000, event["cat"], event["name"]
            times, owner = (int(start), int(start + event["dur"] * 1000)), 1 << 48 | process << 24
            thread, link = owner | event["tid"] + process, event["args"].get("correlation")
            number = strings.setdefault(name + "_v7000" * (kind == "cuda_runtime"), len(strings))
            table, *rest = {
                "kernel": (KERNEL, owner, link, number),
                "cuda_runtime": (RUNTIME, thread, link, number),
                "user_annotation": ("NVTX_EVENTS", thread, 59, name),
                "os": ("OSRT_API", thread, number),
            }[kind]
            rows[table].append((*times, *rest))
    rows["StringIds"] = [(number, text) for text, number in strings.items()]
    rows["META_DATA_CAPTURE"] = [
        ("PROCESS_0:ENVIRONMENT_VARIABLE", f'{name}="{value}"')
        for name, value in environment.items()
    ]
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        for table, its in filter(lambda item: item[1], rows.items()):
            database.execute(f"CREATE TABLE {table} ({TABLES[table]})")
            database.executemany(f"INSERT INTO {table} VALUES ({','.join('?' * len(its[0]))})", its)
    return path


def job(labels=OURS, ranks=3, stat=False):
    """Rank 1 is 30 ms late, and every rank's GPU is idle for 5 ms after a wait."""
    traces = [TraceBuilder(rank, ranks, clock=0) for rank in range(ranks)]
    for rank, trace in enumerate(traces):
        for t in range(0, 600_000, 100_000):
            arrives = t + (80_000 if rank == 1 else 50_000)
            trace.label(labels[0], t, 100_000).label(labels[1], t + 20_000, 61_000)
            trace.kernel(t + 20, 19_980, launch=t + 10)
            trace.runtime("cudaStreamSynchronize", t + 1_000, 19_000)
            trace.kernel(t + 25_000, arrives - t - 25_000, launch=t + 24_990)
            trace.kernel(arrives, t + 81_000 - arrives, ALL_REDUCE, launch=t + 25_000)
            trace.label(labels[2], t + 81_000, 18_000).kernel(t + 81_020, 18_900, launch=t + 81_010)
            if stat:
                trace.add("os", "__xstat64", t + 30_000, 9).add("os", "poll", t + 31_000, 900)
    return traces


def figures(result):
    ranks = [
        {k: v for k, v in rank.items() if k not in ("file", "rank_known")}
        for rank in result["ranks"]
    ]
    return json.loads(
        json.dumps([ranks, result["arrivals"], result["findings"], result["budget"]]),
        parse_float=lambda text: round(float(text), 2),
    )


def test_an_export_gives_what_the_same_events_give_as_traces(tmp_path, capsys):
    for trace in job():
        trace.write(tmp_path / "traces")
    result = run_json(capsys, export(tmp_path / "a b?#.sqlite", job()))
    assert blamed(result) == [("straggler", [1]), ("host_sync", [0, 1, 2])]
    assert figures(result) == figures(run_json(capsys, tmp_path / "traces"))


@pytest.mark.parametrize("step", ["train_step", "training_step_{}"])
def test_bridges_ranges_give_steps_and_phases(tmp_path, capsys, step):
    (trace,) = job([f"{BRIDGE}.{step}", "x", f"{BRIDGE}.train_step.optimizer_step"], ranks=1)
    for number, event in enumerate(e for e in trace.events if e["name"].endswith(step)):
        event["name"], event["dur"] = event["name"].format(number + 1), 99_990
    steps = run_json(capsys, export(tmp_path / "db", [trace]))["ranks"][0]["steps"]
    assert [(s["step"], s["phase_us"]["optimizer"]) for s in steps] == [
        (number, 18_000) for number in range(1, 7)
    ]


def test_file_calls_come_from_the_os_runtime_table(tmp_path, capsys):
    result = run_json(capsys, export(tmp_path / "db", job(stat=True)))
    (site,) = result["ranks"][2]["file_calls"]
    assert (site["call"], site["count"], site["phase"]) == ("stat", 6, "backward")
    assert ("file_io", [0, 1, 2]) in blamed(result)
    assert not any("cannot be seen" in warning for warning in result["warnings"])


def test_an_export_read_in_parts_gives_the_same(tmp_path, capsys, monkeypatch):
    whole = run_json(capsys, export(tmp_path / "db", job(stat=True)))
    monkeypatch.setattr(events, "PART_EVENTS", 20)
    monkeypatch.setattr(spill, "_SAMPLE_EVERY", 2)
    assert figures(run_json(capsys, tmp_path / "db")) == figures(whole)


def test_an_export_of_one_process_has_its_launchers_rank(tmp_path, capsys):
    for name, rank in (("a", 2), ("b", 0), ("c", 1)):
        export(tmp_path / f"{name}.sqlite", [job()[rank]], SLURM_PROCID=rank, SLURM_NTASKS=3)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert blamed(run_json(capsys, tmp_path))[0] == ("straggler", [1])
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_ranges_alone_do_not_clear_a_job_of_several_ranks(tmp_path, capsys):
    for trace in (traces := job()):
        trace.events[:] = [event for event in trace.events if event["cat"] == "user_annotation"]
    assert main(["trace", str(export(tmp_path / "db", traces))]) == 0
    assert "a rank that waits looks like one that works" in " ".join(capsys.readouterr()[0].split())


def refusal(capsys, path):
    assert main(["trace", str(path), "--json"]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    return err


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("CREATE TABLE customers (name)", "no Nsight Systems export"),
        ("PRAGMA user_version = 1", "no Nsight Systems export"),
        ("CREATE TABLE StringIds (id, value)", "no CUDA or NVTX event"),
        ("CREATE TABLE StringIds (id, value); CREATE TABLE NVTX_EVENTS (a)", "unknown schema"),
    ],
)
def test_a_foreign_or_empty_database_gets_one_message(tmp_path, capsys, script, message):
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as database:
        database.executescript(script)
    assert message in refusal(capsys, tmp_path / "db")


@pytest.mark.parametrize("size", [16, 100, 5000, -4096, -1])
def test_a_cut_database_gets_one_message(tmp_path, capsys, size):
    path = export(tmp_path / "db", job())
    path.write_bytes(path.read_bytes()[:size])
    assert "cut short" in refusal(capsys, path)


def test_a_report_is_exported_or_the_command_is_given(tmp_path, capsys, monkeypatch):
    report, nsys = tmp_path / "my job; x.nsys-rep", tmp_path / "nsys"
    report.write_bytes(b"NVIDIA Tegra Profiler Report")
    path = os.environ["PATH"]
    monkeypatch.setenv("PATH", str(tmp_path))
    words = shlex.split(refusal(capsys, report).rpartition(": ")[2])
    assert words[:2] + words[-1:] == ["nsys", "export", str(report)]

    monkeypatch.setenv("PATH", f"{tmp_path}:{path}")
    nsys.write_text(f'#!/bin/sh\ncp {export(tmp_path / "db", job())} "${{3#--output=}}"')
    nsys.chmod(0o755)
    assert blamed(run_json(capsys, report))[0] == ("straggler", [1])
    nsys.write_text("#!/bin/sh\necho made by a newer version >&2; exit 1")
    assert "made by a newer version" in refusal(capsys, report)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (pickle.dumps({"version": "2.9", "pg_status": {}, "entries": []}), "`hotpath status`"),
        (b'{"version": "2.9", "pg_status": {}, "entries": []}', "`hotpath status`"),
        (pickle.dumps({"segments": [], "device_traces": [[]]}), "memory snapshot"),
        (b" [2026-01-01] iteration 1/ 9 | elapsed time per iteration (ms): 9.1", "training log"),
    ],
    ids=range(4),
)
def test_what_is_often_taken_for_a_trace_is_named(tmp_path, capsys, content, words):
    (tmp_path / "file").write_bytes(content)
    assert words in refusal(capsys, tmp_path / "file")
