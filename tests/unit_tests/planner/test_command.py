"""What `hotpath plan` refuses before it runs anything."""

import pytest

from megatron.hotpath import commands


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--gpus 8", "give the job's Megatron flags after --"),
        ("--gpus 8 -- torchrun pretrain_gpt.py --lr 1", "name a script with --script"),
        ("--gpus 8 --script absent.py -- --lr 1", "there is no script at 'absent.py'"),
        ("--gpus 8 -- --hotpath-nothing 1", "unknown flag '--hotpath-nothing'"),
    ],
)
def test_bad_input_gets_one_message(words, message, capsys):
    assert commands.main(["plan", *words.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--gpus 0", "--memory-gib nan", "--gpu v100", "--imbalance .5"])
def test_a_bad_value_is_refused(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        commands.main(["plan", "--gpus", "8", *option.split(), "--", "--lr", "1"])
    assert f"argument {option.split()[0]}:" in capsys.readouterr().err


def test_a_missing_compiler_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("HOTPATH_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert commands.main(["plan", "--gpus", "8", "--", "--lr", "1"]) == 1
    assert "needs cc and nm" in capsys.readouterr().err
    assert (tmp_path / "megatron-hotpath/simgpu").is_dir()
