import pytest

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.vendoring import switch
from tests import jobs, venvs

DIFF = jobs.ROOT / "patches" / "enable-hotpath.diff"


def test_the_diff_exists_once_only_adds_and_quotes_nothing():
    assert DIFF.samefile(switch.DIFF)
    hunk = DIFF.read_text().partition("\n@@")[2].splitlines()[1:]
    assert [line.strip() for line in hunk if not line.startswith("+")] == [""]


@pytest.mark.parametrize("tool", [("git", "apply"), ("patch", "-p1", "-i")])
@pytest.mark.parametrize("version", jobs.CORES)
def test_git_and_patch_give_what_we_give(tmp_path, version, tool):
    stock = (jobs.core(version) / switch.TARGET).read_bytes()
    venvs.write_files(tmp_path, {switch.TARGET: stock.decode()})
    venvs.run(*tool, DIFF, cwd=tmp_path)
    patched = (tmp_path / switch.TARGET).read_bytes()
    assert patched == switch.turned_on(stock) != stock
    assert patched.index(b"hotpath.install()") < patched.index(b"import megatron.core")
    assert switch.turned_off(patched) == stock


@pytest.mark.parametrize(
    "header",
    [
        b"",
        b"# coding: latin-1\n# \xe9\n",
        b'# A fork.\n"""A docstring\n\nwith a blank line."""\n',
        b'"""Doc."""\n\nfrom __future__ import (\n\n    annotations,\n)\n',
        b"\xef\xbb\xbf",
        b"\xef\xbb\xbf# Saved on Windows.\r\n",
    ],
)
def test_a_forks_header_stays_first(header):
    source = header + b"import torch"
    patched = switch.turned_on(source)
    compile(patched, "__init__.py", "exec")
    assert patched.startswith(header) and patched.endswith(b"import torch")
    assert switch.is_on(patched) and not switch.is_on(source)
    assert patched.count(b"\r\n") == (patched.count(b"\n") if b"\r" in header else 0)
    assert switch.turned_on(patched) == patched
    assert switch.turned_off(patched) == source


def test_edited_lines_are_not_guessed_at():
    edited = switch.turned_on(b"import torch\n").replace(b"Added by", b"Put here by")
    with pytest.raises(UsageError, match="by hand"):
        switch.turned_off(edited)
