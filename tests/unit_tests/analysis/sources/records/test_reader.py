import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.hotpath.analysis.results.report import analyze_record
from megatron.hotpath.analysis.sources.records import files
from megatron.hotpath.analysis.sources.records.reader import load_run
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.reports.page import to_html
from megatron.hotpath.reports.views.report import describe
from tests.records import on, write


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize("given_path", ["run/tb/hotpath", "run/tb", "run"])
def test_the_record_is_found_from_the_folders_above_it(tmp_path, given_path):
    folder = write(tmp_path / "run/tb/hotpath")
    run = load_run(tmp_path / given_path)
    assert (run.directory, run.ranks, run.warnings) == (folder, [0, 1, 2, 3], [])


def test_a_folder_of_several_runs_is_refused(tmp_path):
    for name in "ab":
        write(tmp_path / name / "hotpath")
    with pytest.raises(UsageError, match="holds 2 runs"):
        load_run(tmp_path)


def test_a_resume_replaces_the_steps_that_it_does_again(tmp_path):
    write(tmp_path, on([0], data=50), steps=range(1, 31))
    run = load_run(write(tmp_path, steps=range(21, 28), time=100))
    assert (run.warm_up, run.steps[-1], run.warnings) == ([1, 2, 21, 22], 27, [])
    assert (run.phase_ms["data"][0] > 25).tolist() == [step < 21 for step in run.steps]


def test_a_rank_that_missed_the_resume_has_no_stale_steps(tmp_path):
    old = (write(tmp_path, steps=range(1, 31)) / "rank-00002.jsonl").read_bytes()
    write(tmp_path, steps=range(21, 31), time=100)
    (tmp_path / "rank-00002.jsonl").write_bytes(old)
    run = load_run(tmp_path)
    assert np.isnan(run.total_ms[2]).tolist() == [step > 20 for step in run.steps]
    assert run.warnings == ["Some steps are missing from the record of rank 2."]


def test_a_smaller_job_in_the_same_folder_leaves_the_old_ranks_out(tmp_path):
    run = load_run(write(write(tmp_path), ranks=2, steps=range(1, 9), time=100))
    assert (run.ranks, run.steps[-1]) == ([0, 1], 8)
    assert "another number of ranks" in run.warnings[0]


@pytest.mark.parametrize("steps", [range(1, 1), range(1, 3), range(21, 24)])
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_restart_that_died_does_not_hide_the_attempt_before(tmp_path, steps, ranks):
    run = load_run(write(write(tmp_path), ranks=ranks, steps=steps, time=100))
    assert (len(run.ranks), run.steps) == (4, list(range(3, 43)))
    assert "ttempt 2" in run.warnings[0]


@pytest.mark.parametrize(
    "change", [{"tensor": 2}, {"start": {"settings": {"micro_batch_size": 2}}}, {"stages": 2}]
)
def test_another_layout_is_no_slowdown(tmp_path, change):
    write(tmp_path, start={"settings": {"micro_batch_size": 4}})
    write(tmp_path, on(range(4), forward=500), steps=range(43, 80), time=100, **change)
    document = describe(analyze_record(tmp_path))
    assert document.data["first_step"] == 45
    assert "slowdown" not in [finding.cause for finding in document.findings]


@pytest.mark.parametrize("marked", [False, True])
def test_two_jobs_that_write_at_once_are_told_apart(tmp_path, marked):
    first = write(tmp_path / "a", on([1], backward=90))
    second = write(tmp_path / "b", time=0.5 if marked else 9.5)
    for path in first.iterdir():
        entries = [
            json.loads(line) | ({"mark": mark} if marked else {})
            for mark, file in enumerate([path, second / path.name])
            for line in file.read_text().splitlines()
        ]
        entries.sort(key=lambda entry: entry["time"])
        (tmp_path / path.name).write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    newest, earlier = (describe(analyze_record(tmp_path, attempt=number)) for number in (None, 1))
    assert "two jobs share this folder" in newest.warnings[0] and newest.findings == []
    assert (earlier.data["steps"], earlier.findings[0].ranks) == (42, [1])


def test_a_job_that_began_anew_in_a_used_folder_is_noticed(tmp_path):
    run = load_run(write(write(tmp_path), steps=range(1, 20), time=100))
    assert "two jobs share this folder" in run.warnings[0] and run.steps[-1] == 19


@pytest.mark.parametrize("version", [1, 2])
def test_columns_go_by_their_names(tmp_path, version):
    before = load_run(write(tmp_path, on([1], gc=9, read_calls=7), version=version))
    for path in tmp_path.iterdir():
        entries = [json.loads(line) for line in path.read_text().splitlines()]
        for entry in entries:
            for key, values in entry.items():
                if values and (key in ("phases", "counts") or key.endswith("_us")):
                    entry[key] = ["new" if entry["kind"] == "start" else 0, *reversed(values)]
        path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    run = load_run(tmp_path)
    assert run.warnings == []
    for grids in ("phase_ms", "wait_ms", "counts"):
        np.testing.assert_equal(getattr(run, grids), getattr(before, grids))


def test_files_of_a_running_job_may_differ_by_a_step(tmp_path):
    edit(write(tmp_path) / "rank-00001.jsonl", lambda b: b"".join(b.splitlines(True)[:-1]))
    assert describe(analyze_record(tmp_path)).warnings == []


@pytest.mark.parametrize(
    ("damage", "warning"),
    [
        (lambda b: b[:-30], "last line of rank-00001.jsonl is cut short"),
        (lambda b: b.replace(b'"step":9,', b'"step":\xff,'), "1 cut or damaged line in rank-00001"),
        (lambda b: b + b"[" * 3_000_000, "damaged lines"),
        (lambda b: b"", "rank 1 is missing"),
        (lambda b: b.partition(b"\n")[2], "no start line"),
    ],
)
def test_damage_costs_a_warning_and_not_the_finding(tmp_path, damage, warning):
    edit(write(tmp_path, on([3], backward=90)) / "rank-00001.jsonl", damage)
    document = describe(analyze_record(tmp_path))
    assert warning in " ".join(document.warnings)
    assert [finding.ranks for finding in document.findings] == [[3]]


def test_a_copy_made_on_windows_reads_the_same(tmp_path):
    before = load_run(write(tmp_path)).total_ms
    edit(tmp_path / "rank-00000.jsonl", lambda b: b"\xef\xbb\xbf" + b.replace(b"\n", b"\r\n\r\n"))
    run = load_run(tmp_path)
    assert run.warnings == []
    assert (run.total_ms == before).all()


@pytest.mark.parametrize("line", [None, b'{"format": 4, "unheard_of": true}\n'])
def test_a_newer_format_is_refused(tmp_path, line):
    edit(write(tmp_path) / "rank-00001.jsonl", lambda b: line or b.replace(b'at":3', b'at":4'))
    with pytest.raises(UsageError, match=r"format 4.*upgrade"):
        load_run(tmp_path)


def test_reading_in_parallel_gives_the_same_run(tmp_path, monkeypatch):
    alone = load_run(write(tmp_path, on([1], gc=9)))
    monkeypatch.setattr(files, "_PARALLEL_BYTES", 0)
    assert (load_run(tmp_path).own_ms() == alone.own_ms()).all()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(st.booleans(), min_size=21, max_size=21), min_size=4, max_size=4))
def test_any_lines_may_be_lost(tmp_path_factory, kept):
    def fault(rank, step):
        extra = [{"gc": 200}, {"data": 200}, {"forward": 200, "read_bytes": 10**8}, {"other": 200}]
        return extra[rank] | {"allocator_retries": int(step % 7 == 0), "backward": 40 * step}

    folder = write(tmp_path_factory.mktemp("run"), fault, steps=range(1, 22), stages=2)
    for path, keep in zip(sorted(folder.iterdir()), kept, strict=True):
        start, *steps = path.read_bytes().splitlines(True)
        path.write_bytes(start + b"".join(s for s, k in zip(steps, keep, strict=True) if k))
    if not any(map(any, kept)):
        with pytest.raises(UsageError, match="no finished step"):
            load_run(folder)
    else:
        assert " nan" not in to_html(describe(analyze_record(folder)))
