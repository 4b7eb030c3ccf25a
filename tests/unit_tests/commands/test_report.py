import json
import subprocess
import sys

import pytest

from megatron.hotpath.commands import main
from tests.records import on, write


def test_a_person_sees_phases_then_findings_then_the_next_command(tmp_path, capsys):
    folder = write(tmp_path / "my run", on([2], backward=90))
    assert main(["report", str(folder)]) == 0
    out = capsys.readouterr().out
    assert out.index("grad_sync") < out.index("1. straggler on rank 2: 9") < out.index("What to do")
    assert out.endswith(f"Next: hotpath report '{folder}' --html report.html\n")


def test_a_healthy_run_says_so_and_its_one_hiccup_is_listed(tmp_path, capsys):
    main(["report", str(write(tmp_path, on([3], [20], logging=2000)))])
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
    assert "but for 1 slow step, which cost 50% of its time" in capsys.readouterr().out


def test_the_next_command_keeps_the_window_and_the_page_is_named(tmp_path, capsys):
    command = ["report", str(write(tmp_path, on([2], backward=90))), "--steps", "10-30"]
    main(command)
    assert capsys.readouterr().out.endswith("--steps 10-30 --html report.html\n")
    main([*command, "--html", str(tmp_path / "r.html")])
    assert f"Wrote {tmp_path / 'r.html'}\n" in capsys.readouterr().out
