import gzip
import json
import os
import re
import subprocess
import sys

import pytest

from megatron.hotpath.base import progress
from megatron.hotpath.commands import main
from tests import records
from tests.traces import ALL_REDUCE, TraceBuilder, run_json, steady


def with_a_stat(caller="hook.py(1): hook"):
    return steady(steps=1).frames([caller, "<built-in function stat>"], 500, 10)


def ranks(result):
    return [rank["rank"] for rank in result["ranks"]]


def test_a_tensorboard_directory_leads_to_the_traces_beside_it(tmp_path, capsys):
    for rank in (10, 2):
        steady(rank=rank).write(tmp_path / "torch_profile")
    (tmp_path / "tb").mkdir()
    (tmp_path / "tb" / "events.out.tfevents.1").touch()
    (tmp_path / "tb" / "config.json").write_text("{}")
    assert ranks(run_json(capsys, tmp_path / "tb")) == ranks(run_json(capsys, tmp_path)) == [2, 10]


def test_gzip_is_known_by_content_and_an_unzipped_twin_is_read_once(tmp_path, capsys):
    plain = steady().write(tmp_path)
    (tmp_path / "rank-0.json.gz").write_bytes(plain.read_bytes())
    plain.write_bytes(gzip.compress(plain.read_bytes()))
    assert ranks(run_json(capsys, tmp_path)) == ranks(run_json(capsys, plain)) == [0]


def test_a_rank_comes_from_the_trace_then_the_name_then_a_free_number(tmp_path, capsys):
    steady(rank=0).write(tmp_path, "rank-9.json")
    steady(rank=None).write(tmp_path, "rank-5.json")
    steady(rank=None).write(tmp_path, "host_77.pt.trace.json")
    result = run_json(capsys, tmp_path)
    assert ranks(result) == [0, 1, 5]
    assert any("host_77.pt.trace.json names no rank" in w for w in result["warnings"])


def test_a_bad_file_is_a_warning_in_a_folder_and_an_error_by_name(tmp_path, capsys):
    good, bad = steady().write(tmp_path), tmp_path / "rank-1.json"
    bad.touch()
    assert f"left out: {bad} is empty" in run_json(capsys, tmp_path)["warnings"]
    assert main(["trace", str(good), str(bad)]) == 2
    assert capsys.readouterr() == ("", f"hotpath trace: {bad} is empty\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x89PNG", "not JSON, gzipped JSON or an Nsight export"),
        (b'{"model": "gpt"}', 'no "traceEvents"'),
        (b"[1, 2, 3]", "does not hold trace events"),
        (b'[{"name": "a"}, {"name": "b"}]', "does not hold trace events"),
        (b'{"traceEvents": []}', "holds no timed events"),
        (b'{"traceEvents": [{"ph": "X", "na', "cut short"),
        (b"\x1f\x8b\x08\x00", "cut short before its first event"),
        (b"[" * 100_000, "nested over"),
    ],
    ids=range(8),
)
def test_a_file_that_is_no_trace_gets_one_message(tmp_path, capsys, content, message):
    (tmp_path / "file").write_bytes(content)
    assert main(["trace", str(tmp_path / "file"), "--json"]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), message in err) == ("", 1, True)


def test_an_empty_folder_says_how_to_record_a_trace(tmp_path, capsys):
    assert main(["trace", str(tmp_path)]) == 2
    assert "--use-pytorch-profiler" in capsys.readouterr().err


def test_what_a_trace_lacks_is_said(tmp_path, capsys):
    path = TraceBuilder().kernel(0, 5).kernel(9, 5).write(tmp_path)
    path.write_bytes(path.read_bytes()[:-20])
    warnings = "\n".join(run_json(capsys, path, "--fail-on", "file_io")["warnings"])
    for words in (
        "cut short",
        "skipped 1 event",
        "no step markers",
        "no host operators",
        "--pytorch-profiler-collect-callstack",
        "--fail-on file_io checks nothing",
    ):
        assert words in warnings


@pytest.mark.parametrize(("causes", "code"), [("file_io", 3), ("gc,file_io", 3), ("gc", 0)])
def test_the_gate(tmp_path, capsys, causes, code):
    path = str(with_a_stat().write(tmp_path))
    assert main(["trace", path, "--json", "--fail-on", causes]) == code
    assert json.loads(capsys.readouterr().out)["format"] == 1


def test_a_misspelt_cause_is_refused(tmp_path, capsys):
    assert main(["trace", str(steady().write(tmp_path)), "--fail-on", "fileio"]) == 2
    assert "file_io" in capsys.readouterr().err


def test_names_stay_text_in_the_terminal_and_the_page(tmp_path, capsys):
    path, page = with_a_stat("<script>\x1b[2J[bold]x").write(tmp_path), tmp_path / "page.html"
    assert main(["trace", str(path), "--html", str(page)]) == 0
    assert "<script>\\x1b[2J[bold]x" in capsys.readouterr().out
    assert "&lt;script&gt;" in page.read_text()
    assert "<script>" not in page.read_text()


def test_a_long_read_shows_progress_on_stderr(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    assert main(["trace", str(steady().write(tmp_path)), "--json"]) == 0
    out, err = capsys.readouterr()
    assert ranks(json.loads(out)) == [0]
    assert "Reading traces: 0 MB (100%)" in err


def test_torch_is_never_imported(tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "from megatron.hotpath.commands import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", script, "trace", with_a_stat().write(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr, "file_io" in result.stdout) == (0, "", True)


def test_the_heat_map_is_darkest_for_the_late_rank_not_those_that_wait(tmp_path):
    for rank in range(3):
        trace, arrives = TraceBuilder(rank, 3), 80_000 if rank == 1 else 50_000
        trace.step(1, 0, 99_990).kernel(20, arrives - 20, launch=10)
        trace.kernel(arrives, 90_000 - arrives, ALL_REDUCE, launch=30).write(tmp_path)
    main(["trace", str(tmp_path), "--html", str(tmp_path / "page.html")])
    cells = re.findall(r'class="s(\d)" title="rank (\d)', (tmp_path / "page.html").read_text())
    assert cells == [("0", "0"), ("8", "1"), ("0", "2")]


def test_a_page_needs_no_steps(tmp_path):
    path, page = TraceBuilder().kernel(0, 5).write(tmp_path), tmp_path / "page.html"
    assert main(["trace", str(path), "--html", str(page)]) == 0
    assert "no step markers" in page.read_text()


def test_phases_come_in_the_order_of_a_step(tmp_path, capsys):
    path = steady(steps=1).label("forward", 10, 50).label("backward", 70, 50).write(tmp_path)
    (step,) = run_json(capsys, path)["ranks"][0]["steps"]
    assert list(step["phase_us"]) == ["forward", "backward", "other"]


@pytest.mark.parametrize(("idle", "words"), [(0, "Nothing stands out"), (50_000, "idle for 50%")])
def test_a_starved_gpu_is_not_called_healthy(tmp_path, capsys, idle, words):
    main(["trace", str(steady(idle=idle).write(tmp_path))])
    assert words in capsys.readouterr().out


@pytest.mark.parametrize("path", ["", "hotpath", "hotpath/rank-00000.jsonl"])
def test_a_step_record_is_sent_to_the_report(tmp_path, capsys, path):
    records.write(tmp_path / "hotpath", ranks=1)
    assert main(["trace", str(tmp_path / path)]) == 2
    assert "use `hotpath report`" in capsys.readouterr().err


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core reads without workers")
def test_the_readers_end_with_a_command_that_is_killed(tmp_path):
    pipes = [tmp_path / "a", tmp_path / "b"]
    for pipe in pipes:
        os.mkfifo(pipe)
    command = [sys.executable, "-m", "megatron.hotpath", "trace", *pipes]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process, open(pipes[0], "wb"):
        process.kill()
        # Its stdout closes only once no reader holds it.
        assert process.communicate(timeout=60)[0] == b""
