import hashlib
import itertools
import json
import shutil
from pathlib import Path

import pytest

from megatron.hotpath.commands import main
from megatron.hotpath.vendoring import manifest, package, switch, upstream
from tests import venvs

MEGATRON = {
    switch.TARGET: "# A fork.\n\nimport torch\n",
    "megatron/core/package_info.py": "MAJOR = 0\nMINOR = 18\nPATCH = 7\n",
    "megatron/training/__init__.py": "",
}


@pytest.fixture(autouse=True)
def small(tmp_path, monkeypatch):
    """Few files to copy. test_vendored_tree.py copies the real ones."""
    venvs.write_files(tmp_path / "ours", {"__init__.py": "", "gpt/__main__.py": "# ours\n"})
    monkeypatch.setattr(package, "SOURCE", tmp_path / "ours")
    monkeypatch.setattr(package, "_BUNDLED", ("mdurl",))


@pytest.fixture
def fork(tmp_path):
    venvs.write_files(tmp_path / "my fork", MEGATRON | {"LICENSE": "Their terms.\n"})
    return tmp_path / "my fork"


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    venvs.fake_distribution(site, "megatron-core", "0.18.7", MEGATRON)
    venvs.write_files(site, {"LICENSE": "A stranger's.", "megatron/bridge/__init__.py": ""})
    monkeypatch.setattr(upstream, "find_root", lambda: site)
    return site


@pytest.fixture
def vendor(capsys):
    def run(*arguments, code=0):
        assert main(["vendor", *map(str, arguments), "--json"]) == code
        out, err = capsys.readouterr()
        assert not code or (not out and err.count("\n") == 1)
        return err if code else json.loads(out)

    return run


def snapshot(root):
    return {p.relative_to(root): p.is_file() and p.read_bytes() for p in root.rglob("*")}


def test_apply_and_revert_are_idempotent_and_leave_no_trace(fork, vendor):
    stock = snapshot(fork)
    assert vendor("--apply", fork)["versions"]["megatron-core"] == "0.18.7"
    applied = snapshot(fork)
    assert switch.is_on(applied[Path(switch.TARGET)])
    assert (fork / "megatron/hotpath/_bundled/mdurl/__init__.py").is_file()
    assert vendor("--apply", fork)["changed"] == []
    assert snapshot(fork) == applied
    venvs.write_files(fork, {"megatron/hotpath/__pycache__/left.pyc": "by a run"})
    assert vendor("--revert", fork)["changed"]
    assert vendor("--revert", fork)["changed"] == []
    assert snapshot(fork) == stock


def test_a_tree_has_no_simulated_gpu(fork, vendor):
    venvs.write_files(package.SOURCE, {"simgpu/build.py": ""})
    vendor("--apply", fork)
    copy = fork / "megatron/hotpath"
    assert (copy / "gpt").is_dir() and not (copy / "simgpu").exists()


def test_apply_upgrades_an_older_copy(fork, vendor):
    (package.SOURCE / "old.py").touch()
    vendor("--apply", fork)
    (package.SOURCE / "old.py").rename(package.SOURCE / "new.py")
    vendor("--apply", fork)
    assert [path.name for path in (fork / package.FOLDER).glob("???.py")] == ["new.py"]


@pytest.mark.parametrize("mode", ["--apply", "--revert"])
@pytest.mark.parametrize("name", ["__init__.py", "my_patch.py"])
def test_the_users_edits_are_never_lost(fork, vendor, mode, name):
    vendor("--apply", fork)
    (fork / package.FOLDER / name).write_text("mine = 1\n")
    before = snapshot(fork)
    assert name in vendor(mode, fork, code=2)
    assert snapshot(fork) == before


@pytest.mark.parametrize("mode", ["--apply", "--revert"])
def test_a_failure_at_any_move_changes_nothing(fork, vendor, monkeypatch, mode):
    if mode == "--revert":
        vendor("--apply", fork)
    before, rename = snapshot(fork), Path.rename
    for failing in range(4):
        calls = itertools.count()

        def flaky(source, target, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(28, "No space left on device")
            return rename(source, target)

        monkeypatch.setattr(Path, "rename", flaky)
        assert "No space" in vendor(mode, fork, code=1)
        assert snapshot(fork) == before


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({switch.TARGET: "<<<<<<< HEAD\n"}, "not valid Python"),
        ({"megatron/hotpath/theirs.py": ""}, "not put there by hotpath"),
        ({manifest.NAME: '{"format": 2}'}, "upgrade"),
        ({manifest.NAME: "[]"}, "damaged"),
    ],
)
def test_an_odd_fork_is_refused_untouched(fork, vendor, files, message):
    venvs.write_files(fork, files)
    before = snapshot(fork)
    assert message in vendor("--apply", fork, code=2)
    assert snapshot(fork) == before


def test_the_wrong_folder_is_refused(fork, site, vendor):
    assert "top folder" in vendor("--apply", fork / "megatron", code=2)
    assert "--apply" in vendor(fork, code=2)
    assert "outside" in vendor(site / "megatron/core/tree", code=2)
    assert not (site / "megatron/core/tree").exists()


def test_where_pip_installed_us_only_the_diff_is_applied(site, vendor, monkeypatch):
    shutil.copytree(package.SOURCE, site / package.FOLDER)
    monkeypatch.setattr(package, "SOURCE", site / package.FOLDER)
    stock = snapshot(site)
    assert vendor("--apply", site)["changed"] == [switch.TARGET]
    vendor("--revert", site)
    assert snapshot(site) == stock


def test_a_tree_lists_its_files_and_owns_up_to_a_missing_licence(tmp_path, site, vendor):
    tree = tmp_path / "new" / "tree"
    assert "no licence file" in vendor(tree)["warnings"][0]
    assert (tree / upstream.NOTICE).exists() and not (tree / "LICENSE").exists()
    assert {path.name for path in (tree / "megatron").iterdir()} == {"core", "training", "hotpath"}
    assert json.loads((tree / manifest.NAME).read_text())["files"] == {
        f"megatron/{path}": hashlib.sha256(content).hexdigest()
        for path, content in snapshot(tree / "megatron").items()
        if content is not False
    }


def test_a_tree_takes_the_licence_of_a_wheel_or_a_checkout(
    tmp_path, site, fork, monkeypatch, vendor
):
    shipped = {"megatron_core-0.18.7.dist-info/licenses/LICENSE": "The wheel's terms.\n"}
    venvs.fake_distribution(site, "megatron-core", "0.18.7", MEGATRON | shipped)
    assert vendor(tmp_path / "a")["warnings"] == []
    assert (tmp_path / "a/LICENSE").read_text() == "The wheel's terms.\n"
    monkeypatch.setattr(upstream, "find_root", lambda: fork)
    vendor(tmp_path / "b")
    assert (tmp_path / "b/LICENSE").read_text() == "Their terms.\n"


def test_writing_again_keeps_the_users_script_and_edits(tmp_path, site, vendor):
    tree = tmp_path / "tree"
    vendor(tree)
    (tree / "pretrain_gpt.py").write_text("theirs")
    assert vendor(tree)["changed"] == vendor("--apply", tree)["changed"] == []
    venvs.write_files(site, {"megatron/core/newer.py": ""})
    assert "megatron" in vendor(tree)["changed"]
    assert (tree / "pretrain_gpt.py").read_text() == "theirs"
    (tree / "megatron/core/newer.py").write_text("edited")
    assert "newer.py" in vendor(tree, code=2)


def test_a_tree_that_fails_leaves_no_folder(tmp_path, site, vendor, monkeypatch):
    monkeypatch.setattr(package, "_BUNDLED", ("not-installed",))
    assert "not-installed" in vendor(tmp_path / "new" / "tree", code=1)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("mode", ["--apply", "--revert"])
def test_litter_and_converted_line_ends_are_not_the_users_edits(fork, vendor, mode):
    vendor("--apply", fork)
    for path in filter(Path.is_file, fork.rglob("*")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    litter = (".DS_Store", "gpt/._main.py", "Thumbs.db", ".mypy_cache/3.12/x.json", "old.pyc")
    venvs.write_files(fork / package.FOLDER, dict.fromkeys(litter, "x"))
    assert package.FOLDER in vendor(mode, fork)["changed"]
    assert (fork / package.FOLDER).exists() == (mode == "--apply")
    assert switch.is_on((fork / switch.TARGET).read_bytes()) == (mode == "--apply")


@pytest.mark.parametrize("mode", ["--apply", "--revert"])
@pytest.mark.parametrize("run_from_the_tree", [False, True])
def test_a_lost_manifest_is_no_success(fork, vendor, monkeypatch, mode, run_from_the_tree):
    vendor("--apply", fork)
    (fork / manifest.NAME).unlink()
    before = snapshot(fork)
    with monkeypatch.context() as inside:
        if run_from_the_tree:
            inside.setattr(package, "SOURCE", fork / package.FOLDER)
        assert "is missing" in vendor(mode, fork, code=2)
    assert snapshot(fork) == before
    shutil.rmtree(fork / package.FOLDER)  # as it advises
    assert vendor(mode, fork)["changed"]


@pytest.mark.parametrize(
    "source",
    ['"""Doc."""; x = (\n1)\n', '"""Doc."""; x = """\n"""\n', '"""Doc."""; x = \\\n1\n'],
)
def test_a_file_that_our_lines_would_break_is_left_alone(fork, vendor, source):
    (fork / switch.TARGET).write_text(source)
    before = snapshot(fork)
    assert "do not fit" in vendor("--apply", fork, code=2)
    assert snapshot(fork) == before


def test_a_commit_of_the_tree_holds_all_of_ours_whatever_it_ignores(fork, vendor):
    venvs.write_files(package.SOURCE, {"runs/a.py": "", "slurm.py": ""})
    (fork / ".gitignore").write_text("runs/\nslurm*\n*.pyc\n")
    vendor("--apply", fork)
    venvs.write_files(fork / package.FOLDER, {"runs/__pycache__/a.pyc": ""})
    venvs.run("git", "init", cwd=fork)
    seen = venvs.run("git", "ls-files", "-o", "--exclude-standard", package.FOLDER, cwd=fork)
    written = json.loads((fork / manifest.NAME).read_text())["files"]
    assert set(seen.stdout.split()) == {name for name in written if "_bundled" not in name}


def test_a_core_newer_than_any_tested_gets_one_warning(fork, vendor):
    assert vendor("--apply", fork)["warnings"] == []
    (fork / "megatron/core/package_info.py").write_text("MAJOR = 0\nMINOR = 99\nPATCH = 0\n")
    (warning,) = vendor("--apply", fork)["warnings"]
    assert "0.99.0 is newer" in warning
