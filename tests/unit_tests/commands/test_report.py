import json
import subprocess
import sys

import pytest

from megatron.hotpath.analysis.sources.records import reader
from megatron.hotpath.commands import main
from tests.records import both, on, write


def test_a_person_sees_the_budget_then_findings_then_the_next_command(tmp_path, capsys):
    folder = write(tmp_path / "my run", on([2], backward=90))
    assert main(["report", str(folder)]) == 0
    out = capsys.readouterr().out
    places = [out.index(words) for words in ("ideal step", "1. straggler on rank 2", "grad_sync")]
    assert places == sorted(places)
    assert out.endswith(f"Next: hotpath report '{folder}' --html report.html\n")


def test_a_healthy_run_says_so_and_its_one_hiccup_is_listed(tmp_path, capsys):
    main(["report", str(write(tmp_path, on([3], [20], logging=1000)))])
    out = capsys.readouterr().out
    assert "looks healthy" in out
    assert [(w[0], w[2], w[3]) for w in map(str.split, out.splitlines()) if w[:1] == ["20"]] == [
        ("20", "3", "logging")
    ]


def test_json_is_alone_on_stdout_and_torch_is_never_imported(tmp_path):
    code = "import sys; from megatron.hotpath.commands import main; main(); "
    code += "assert 'torch' not in sys.modules"
    flags = ["report", write(tmp_path, on([1], gc=50)), "--json", "--html", tmp_path / "r.html"]
    result = json.loads(subprocess.check_output([sys.executable, "-c", code, *flags]))
    assert [result[key] for key in ("format", "steps", "ranks", "warnings")] == [1, 42, 4, []]
    assert list(result["findings"][0]) == ["cause", "ranks", "ms_per_step", "evidence", "advice"]
    assert result["phases"]["gc"]["slowest_rank_ms"] == 50
    assert 'id="heat-map"' in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (None, "does not exist"),
        ({}, "train with --hotpath-dir"),
        ({"rank-0.json.gz": ""}, "use `hotpath trace`"),
        ({"rank-0.jsonl": '{"text": "a corpus"}\n'}, "no readable step record"),
    ],
)
def test_a_wrong_folder_gets_one_message(tmp_path, capsys, files, message):
    folder = tmp_path / "run"
    if files is not None:
        folder.mkdir()
        for name, text in files.items():
            (folder / name).write_text(text)
    assert main(["report", str(folder), "--json"]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_steps_outside_the_record_get_one_message(tmp_path, capsys):
    assert main(["report", str(write(tmp_path)), "--steps", "90-99"]) == 2
    assert "no step from 90 to 99" in capsys.readouterr().err


def test_the_page_never_overwrites_the_record(tmp_path, capsys):
    file = write(tmp_path) / "rank-00000.jsonl"
    before = file.read_bytes()
    assert main(["report", str(tmp_path), "--html", str(file)]) == 2
    assert "not an HTML page" in capsys.readouterr().err
    assert file.read_bytes() == before


def test_a_hiccup_that_ate_the_run_is_not_passed_over(tmp_path, capsys):
    main(["report", str(write(tmp_path, on([3], [20], logging=37_480)))])
    out = capsys.readouterr().out
    assert "No known cause accounts for 50% of the step" in out and "healthy" not in out


def test_the_next_command_keeps_the_window_and_the_page_is_named(tmp_path, capsys):
    command = ["report", str(write(tmp_path, on([2], backward=90))), "--steps", "10-30"]
    main(command)
    assert capsys.readouterr().out.endswith("--steps 10-30 --html report.html\n")
    main([*command, "--html", str(tmp_path / "r.html")])
    assert f"Wrote {tmp_path / 'r.html'}\n" in capsys.readouterr().out


@pytest.fixture
def report(capsys):
    def run(folder, *flags, code=0):
        assert main(["report", str(folder), "--json", *map(str, flags)]) == code
        return json.loads(capsys.readouterr().out)

    return run


def test_fail_on_exits_with_3_for_its_causes_only(tmp_path, report):
    write(tmp_path, on([2], backward=90))
    assert report(tmp_path, "--fail-on", "gc,straggler", code=3)["findings"]
    assert "checks nothing" in report(tmp_path, "--fail-on", "host_sync")["warnings"][0]
    assert main(["report", str(tmp_path), "--fail-on", "stragler"]) == 2


@pytest.mark.parametrize(
    ("gpu", "flags", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", [], 989),
        ("NVIDIA H100 PCIe", [], 756),
        ("NVIDIA H20", [], 148),
        ("NVIDIA GB200", [], 2500),
        ("NVIDIA RTX A1000", [], None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", [], None),
        ("a new one", ["--peak-tflops", 500], 500),
    ],
)
def test_tokens_flops_and_memory(tmp_path, report, gpu, flags, peak):
    counts = {"tokens": 937_000, "mega_operations": 4 * 93_700_000, "other_gpu_bytes": 2 << 30}
    counts |= {"allocated_bytes": 50 << 30, "reserved_bytes": 60 << 30}
    write(tmp_path, on(range(4), **counts), start={"gpu": gpu, "gpu_bytes": 80 << 30})
    found = report(tmp_path, *flags)
    assert found["tokens_per_second"] == pytest.approx(1e6, rel=0.01)
    assert found["mfu"] == (peak and pytest.approx(100 / peak, rel=0.01))
    assert [rank["headroom"] for rank in found["memory"]] == [18 << 30] * 4


def test_format_1_gives_null_for_what_it_lacks_and_cannot_tell_why_it_ends(
    tmp_path, report, capsys
):
    found = report(write(tmp_path, version=1, steps=range(1, 12)))
    assert (found["tokens_per_second"], found["mfu"], found["memory"]) == (None, None, [])
    assert found["ideal_step_ms"] == pytest.approx(937, rel=0.01) and found["goodput"] > 0.99
    main(["report", str(tmp_path)])
    out = capsys.readouterr().out
    assert "ends after step 11, at 1970-01-01 00:00:10 UTC, and cannot tell why" in out
    assert "healthy" not in out


def test_goodput_shows_each_kind_of_lost_time(tmp_path, report):
    slow = both(on(range(4), [1, 21], forward=3000), on(range(4), [20], checkpoint=10_000))
    write(tmp_path, slow, steps=range(1, 31), time=50, start={"launched": 0})
    write(tmp_path, slow, steps=range(21, 41), time=1000, start={"launched": 980})
    seconds = {"training": 40 * 0.937, "start_up": 50 + 20 + 6, "saves": 10, "evaluation": 0}
    seconds |= {"repeated_steps": 10 * 0.937 + 3, "between_attempts": 980 - 66 - 28.1, "other": 0}
    found = report(tmp_path, "--steps", "5-9")
    assert found["seconds"] == pytest.approx(seconds, abs=0.5)
    assert found["goodput"] == pytest.approx(37.5 / 1021.7, rel=0.01)
    assert report(tmp_path, "--attempt", 2)["seconds"]["between_attempts"] == 0


def test_any_attempt_can_be_chosen(tmp_path, report):
    write(tmp_path, on([1], backward=90))
    write(tmp_path, on(range(2), forward=900), ranks=2, steps=range(43, 80), time=100)
    newest = report(tmp_path)
    assert newest["findings"] == [] and "--attempt 1" in newest["warnings"][0]
    assert [each["shown"] for each in newest["attempts"]] == [False, True]
    for flags in (["--attempt", 1], ["--steps", "3-40"]):
        assert report(tmp_path, *flags)["findings"][0]["ranks"] == [1]
    assert main(["report", str(tmp_path), "--attempt", "3"]) == 2


def test_a_record_too_large_for_memory_gets_one_message(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(reader, "_size", lambda paths: 1 << 60)
    for words in (["report"], ["compare", str(tmp_path)]):
        assert main([*words, str(write(tmp_path))]) == 1
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1) and "--steps" in err


def test_the_page_shows_the_budget_and_the_pipeline(tmp_path, report):
    report(write(tmp_path, on([3], forward=200), stages=4), "--html", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert 'title="stage_imbalance: ' in page and page.count('title="backward of microbatch') == 32
