import msgspec
import pytest

from megatron.hotpath.analysis.results.report import analyze_record
from megatron.hotpath.formats import pulse
from tests import pulses
from tests.records import on, write


@pytest.mark.parametrize(
    ("shape", "verdict"),
    [
        ({}, "healthy"),
        ({"fault": on(range(4), [20, 40], evaluation=30_000)}, "healthy"),
        ({"fault": on([2], backward=90)}, "findings"),
        ({"steps": range(1, 4)}, "warnings"),
        ({"start": {"settings": {"train_iters": 1000}}}, "inconclusive"),
    ],
)
def test_the_verdict_is_a_field(tmp_path, shape, verdict):
    assert analyze_record(write(tmp_path, **shape)).verdict == verdict


def test_slow_steps_at_one_line_are_not_called_healthy(tmp_path):
    (folder := write(tmp_path) / pulse.FOLDER).mkdir()
    slow = {"format": pulse.FORMAT, "time": 20.0, "phase": "forward", "stack": pulses.ASLEEP}
    slow |= {"extra_ms": 60.0, "samples": 4, "matching": 4}
    lines = msgspec.json.Encoder().encode_lines([slow | {"step": step} for step in (10, 20)])
    pulse.file_of(folder, 1, "slow").write_bytes(lines)
    result = analyze_record(tmp_path)
    assert (result.verdict, result.recurring_place.steps) == ("slow_place", [10, 20])


def test_a_hang_comes_before_the_other_findings_and_needs_no_finished_step(tmp_path):
    pulses.write(tmp_path, [pulses.one(rank, waits=rank != 1, idle=400) for rank in range(4)])
    early = analyze_record(tmp_path)
    assert (early.verdict, early.figures) == ("interrupted", None)
    result = analyze_record(write(tmp_path, on([2], backward=90)))
    assert result.verdict == "interrupted"
    assert [(f.cause, f.ranks) for f in result.findings] == [("hang", [1]), ("straggler", [2])]
