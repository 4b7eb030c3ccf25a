import json
import re
import subprocess
import sys

import pytest

from megatron.hotpath.analysis.sources.records import reader
from megatron.hotpath.commands import main
from megatron.hotpath.formats.pulse import Failure
from megatron.hotpath.formats.record import COUNTS
from tests import pulses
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
    seconds |= dict.fromkeys(("skipped_updates", "outside", "offload", "other_models"), 0)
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
    monkeypatch.setattr(reader, "align", lambda *_: bytearray(1 << 60))
    for words in (["report"], ["compare", str(tmp_path)]):
        assert main([*words, str(write(tmp_path))]) == 1
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1) and "--steps" in err


def test_the_page_shows_the_budget_and_the_pipeline(tmp_path, report):
    report(write(tmp_path, on([3], forward=200), stages=4), "--html", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert 'title="stage_imbalance: ' in page and page.count('title="backward of microbatch') == 32


@pytest.mark.parametrize(
    ("mega_operations", "speed"),
    [(4 * 93_700_000, "100.0 TFLOP/s"), (4 * 93_700, "100.0 GFLOP/s"), (4 * 30, "32.0 MFLOP/s")],
)
def test_a_small_speed_keeps_its_digits(tmp_path, capsys, mega_operations, speed):
    write(tmp_path, on(range(4), mega_operations=mega_operations), noise=0)
    main(["report", str(tmp_path), "--peak-tflops", "1000"])
    out = capsys.readouterr().out
    assert f"{speed} on each rank" in out and float(re.search(r"MFU (\S+)%", out)[1]) > 0
    main(["compare", str(tmp_path), str(tmp_path)])
    figure, unit = speed.split()
    assert re.search(rf"{unit} on each rank +{figure}", capsys.readouterr().out)


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(on(range(4), [20], evaluation=2000), id="evaluation"),
        pytest.param(on([3], [20], logging=1000), id="one slow step"),
    ],
)
def test_the_ideal_steps_share_is_one_figure_everywhere(tmp_path, capsys, fault):
    main(["report", str(write(tmp_path, fault)), "--html", str(tmp_path / "r.html")])
    out, page = capsys.readouterr().out, (tmp_path / "r.html").read_text()
    in_table = re.search(r"^ideal step +\S+ +(\d+)", out, re.MULTILINE)[1]
    assert int(in_table) < 100
    assert f"the ideal step is {in_table}% of the mean step" in out
    assert f"</i>ideal {in_table}%<" in page


def test_a_hung_jobs_report_shows_the_culprit_and_leads_to_its_stacks(tmp_path, capsys):
    ranks = [pulses.one(rank, waits=rank != 1, idle=400) for rank in range(4)]
    main(["report", str(pulses.write(write(tmp_path), ranks))])
    out = capsys.readouterr().out
    assert "Ranks at fault" in out and "level_39" in out
    assert out.endswith(f"Next: hotpath capture {tmp_path} stacks --ranks 1\n")


def test_a_crashed_jobs_report_does_not_send_the_user_back_to_status(tmp_path, report):
    failure = Failure("ValueError: no", 12, "forward", 5.0, pulses.ASLEEP, secondary=False)
    crashed = pulses.one(0, ranks=1, waits=False, idle=0, ending="exception", failure=failure)
    pulses.write(tmp_path, [crashed])
    assert report(tmp_path)["next"] == "hotpath doctor"
    found = report(write(tmp_path, ranks=1, steps=range(1, 101)))
    assert found["verdict"] == "interrupted"
    assert found["next"] == f"hotpath report {tmp_path} --steps 51-100 --html report.html"


def rewritten(folder, change):
    for path in folder.glob("rank-*.jsonl"):
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        change(lines)
        path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return str(folder)


def test_a_wait_that_is_longer_than_its_phase_is_a_damaged_line(tmp_path, capsys):
    def lengthen(lines):
        for line in lines[10:]:
            line["host_wait_us"] = [2**53] * len(line["host_wait_us"])

    folder = rewritten(write(tmp_path, on([1], gc=50)), lengthen)
    assert main(["report", folder, "--json", "--html", f"{folder}/page.html"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["steps"] == 9 and "damaged lines" in found["warnings"][0]


@pytest.mark.parametrize("count", COUNTS)
def test_a_record_may_lack_any_count(tmp_path, capsys, count):
    def drop(lines):
        place = lines[0]["counts"].index(count)
        for line in lines:
            del line["counts"][place]

    assert main(["report", rewritten(write(tmp_path, on([2], backward=90)), drop)]) == 0
    assert "straggler on rank 2" in capsys.readouterr().out


def test_a_deeply_nested_line_among_the_slow_steps_is_skipped(tmp_path, capsys):
    folder = write(tmp_path, on([2], backward=90))
    (folder / "watch").mkdir()
    (folder / "watch/rank-00000.slow").write_text(f'{{"x":{"[" * 200_000}{"]" * 200_000}}}\n')
    assert main(["report", str(folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["slow_places"] == []


def test_a_password_that_an_earlier_release_stored_is_not_shown(tmp_path, capsys):
    def store(lines):
        lines[0]["settings"] = {"metrics_backend": "postgres://me:hidden@db/x"}

    old, new = (write(tmp_path / name, on([2], backward=90)) for name in "ab")
    rewritten(new, lambda lines: lines[0].update(settings={"metrics_backend": "none"}))
    main(["compare", rewritten(old, store), str(new)])
    assert "postgres://[redacted]@db/x" in capsys.readouterr().out
