from pathlib import Path

import pytest

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.settings import parse


def test_our_flags_leave_the_command_line_and_win_over_variables():
    line = "--lr 1 --hotpath-device=cpu --hotpath-disable a,b --bf16 --hotpath-disable c"
    variables = {"HOTPATH_DEVICE": "cuda", "HOTPATH_AUDIT_STEPS": "5-6", "HOTPATH_DIR": ""}
    chosen, rest = parse(line.split(), variables)
    assert rest == ["--lr", "1", "--bf16"]
    assert (chosen.device, chosen.disable, chosen.dir) == ("cpu", {"a", "b", "c"}, None)
    assert list(chosen.audit_steps) == [5, 6]
    assert {"--bf16", "--hotpath-audit-steps"} <= chosen.given


def test_other_words_stay_as_they_are_even_around_a_double_dash():
    others = ["--timers", "-h", "--name=a b", "-1", "--", "--lr"]
    chosen, rest = parse([*others, "--hotpath-dir", "-run", ""], {})
    assert (chosen.dir, rest) == (Path("-run"), [*others, ""])


def test_where_the_record_goes():
    default, explicit = parse([], {})[0], parse(["--hotpath-dir", "my run"], {})[0]
    assert default.record_dir(None) is None
    assert default.record_dir("tb") == Path("tb/hotpath")
    assert explicit.record_dir("tb") == Path("my run")


@pytest.mark.parametrize(
    "line",
    [
        "--hotpath-device gpu",
        "--hotpath-dir",
        "--hotpath-dir --bf16",
        "--hotpath-devise cpu",
        "--hotpath-audit-steps 6-5",
        "--hotpath-audit-steps 0-1",
        "--timers-interval 0",
    ],
)
def test_a_bad_flag_is_named(line):
    with pytest.raises(UsageError, match=line.split()[0]):
        parse(line.split(), {})


def test_a_bad_variable_is_named():
    with pytest.raises(UsageError, match="HOTPATH_DEVICE"):
        parse([], {"HOTPATH_DEVICE": "tpu"})
