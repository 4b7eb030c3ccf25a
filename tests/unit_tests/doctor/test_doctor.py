import dataclasses
import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.commands import doctor, main
from megatron.hotpath.doctor import checkup, dataset_helper, filesystems, machine, problems
from megatron.hotpath.doctor.machine import LIBRARIES, Library, Machine, Megatron, ProbeResult
from megatron.hotpath.reports import show
from tests import venvs

B200 = {"name": "NVIDIA B200", "capability": [10, 0], "memory_bytes": 178 * 2**30}
CORE = Megatron("0.19.2", "/tree/megatron/core", installed_version="0.19.2")


def node(libraries=None, built_for=("sm_90", "sm_100"), devices=8, environ=None, **megatron):
    """A healthy GPU node, but for what is given."""
    return Machine(
        dataclasses.replace(CORE, **megatron),
        dict.fromkeys(LIBRARIES, Library("ok", "2.8.0a0")) | (libraries or {}),
        ProbeResult({"cuda": "12.9", "built_for": built_for, "devices": [B200] * devices}),
        [],
        environ or {},
    )


OLD_RESILIENCY = {"nvidia-resiliency-ext": Library("ok", "0.4.0")}
NO_FUSED = {"NVTE_FUSED_ATTN": "0"}
OLD_CORE = {"version": "0.16.1", "installed_version": ""}


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (node(), []),
        (node({"torch": Library("ok", "2.16.0a0")}), ["new-torch"]),
        (node({"torch": Library("ok", "2.16.0")}, version="0.21.0", installed_version=""), []),
        (node(version="0.22.0", installed_version=""), ["untested-core"]),
        (node(OLD_RESILIENCY), ["old-resiliency"]),
        (node(OLD_RESILIENCY | {"triton": Library("absent")}, **OLD_CORE), []),
        (node({"triton": Library("absent")}), ["no-triton"]),
        (node({"flash-attn": Library("broken", error="undefined symbol")}), ["broken-flash-attn"]),
        (node({"flash-attn": Library("absent")}, environ=NO_FUSED), ["no-fast-attention"]),
        (node({"transformer-engine": Library("ok", "2.4.0+3cd6870")}), ["old-engine"]),
        (node({"transformer-engine": Library("ok", "2.10.0")}), []),
        (node(environ=NO_FUSED), ["attention-variable"]),
        (node(built_for=["sm_80", "sm_90a"]), ["gpu-not-built-for"]),
        (node(devices=0), ["no-gpu"]),
        (node(devices=0, environ={"HOTPATH_DEVICE": "cpu"}), []),
        (node(version="0.15.0"), ["untested-core", "shadowed-core"]),
        (node(has_training=False), ["no-training"]),
        (node(helper_fault="no make"), ["dataset-helper"]),
    ],
)
def test_known_bad_combinations(facts, expected):
    assert [problem.name for problem in problems.find(facts, [])] == expected


def test_a_gpu_node_is_described(capsys):
    show(doctor.describe(checkup.Checkup(node(), [], [], [], has_dataset=False)))
    said = capsys.readouterr().out
    assert "8 x NVIDIA B200 (178 GiB)" in said and "No problem found" in said


def test_it_reports_a_wreck_of_an_install(tmp_path, monkeypatch, capsys):
    venvs.old_resiliency_package(tmp_path)
    files = {
        "megatron/core/__init__.py": "print('noise')\nraise RuntimeError('a [bad] fork')\n",
        "megatron/core/package_info.py": "MAJOR = 0\nMINOR = 18\nPATCH = 0\n",
        "transformer_engine/__init__.py": "import os\nos.kill(os.getpid(), 11)\n",
        "apex/__init__.py": "import pyramid_is_missing\n",
        "flash_attn.py": "__version__ = '2.7.4'\n",
    }
    venvs.write_files(tmp_path, files)
    monkeypatch.chdir(tmp_path)
    assert main(["doctor", "--json"]) == 1

    said = json.loads(capsys.readouterr().out)
    assert said["megatron"]["path"] == str(tmp_path / "megatron/core")
    assert f"a [bad] fork ({tmp_path}/megatron/core/__init__.py:2)" in said["megatron"]["error"]
    assert "Segmentation fault" in said["libraries"]["transformer-engine"]["error"]
    assert said["libraries"]["flash-attn"]["version"] == "2.7.4"  # tried after the crash
    assert said["libraries"]["torch"]["state"] == "ok"
    assert {problem["name"] for problem in said["problems"]} >= {
        *("megatron-import", "old-resiliency", "wrong-apex", "broken-transformer-engine"),
        *("shadowed-core", "dataset-helper"),
    }


def test_a_training_loop_that_cannot_be_imported_is_fatal(tmp_path):
    venvs.write_files(tmp_path, {"core/__init__.py": ""})
    location = ProbeResult({"path": str(tmp_path / "core"), "has_training": True})

    def error(loop):
        survey = ProbeResult({"import_errors": {loop: "ImportError('abi')"}})
        return machine._megatron(location, survey).error

    assert not error("megatron.bridge.training.train")
    found = problems.find(node(error=error("megatron.training.training")), [])
    assert [(p.name, p.fatal, "abi" in p.what) for p in found] == [("megatron-import", True, True)]


def test_an_older_copy_of_hotpath_in_this_folder_is_a_warning(tmp_path, monkeypatch):
    files = {"megatron/hotpath/__init__.py": "def install(): pass", "megatron/core/__init__.py": ""}
    venvs.write_files(tmp_path, files)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "LIBRARIES", {})
    found = machine.examine()
    assert (found.megatron.error, found.outdated_hotpath) == ("", f"{tmp_path}/megatron/hotpath")
    healthy = dataclasses.replace(node(), outdated_hotpath=found.outdated_hotpath)
    assert [(p.name, p.fatal) for p in problems.find(healthy, [])] == [("old-hotpath", False)]


def test_data_paths_are_taken_as_megatron_takes_them(tmp_path):
    (tmp_path / "a.idx").touch()
    blend = ["0.3", str(tmp_path / "a"), "7", str(tmp_path)]
    assert filesystems.data_files(blend) == [tmp_path / "a.idx"]  # one for each filesystem
    with pytest.raises(UsageError, match=r"b\.idx"):
        filesystems.data_files([str(tmp_path / "b")])


def test_a_slow_filesystem_is_a_problem(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: time.sleep(0.001))
    cost = filesystems.measure("data", tmp_path)
    assert cost.lookup_us >= 1000
    assert [problem.name for problem in problems.find(node(), [cost])] == ["slow-metadata"]


def test_only_a_dataset_is_sent_on_to_the_storage_benchmark(tmp_path, monkeypatch):
    (tmp_path / "corpus.idx").touch()
    monkeypatch.setattr(checkup, "examine", lambda: node(path=""))
    dataset, folder = (
        doctor.describe(checkup.check_machine([str(path)])).next_command
        for path in (tmp_path / "corpus", tmp_path)
    )
    assert dataset.startswith("hotpath storage") and folder == "hotpath patches"


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_broken_numpy_is_named(tmp_path, flags):
    # torch too, which keeps the probes quick.
    venvs.write_files(tmp_path, dict.fromkeys(("numpy.py", "torch.py"), "raise ImportError('abi')"))
    command = [sys.executable, "-m", "megatron.hotpath", "doctor", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "numpy is broken" in done.stdout


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_fix_for_a_missing_dataset_helper_builds_it(tmp_path):
    datasets = tmp_path / "my checkout"
    datasets.mkdir()
    shutil.copy(venvs.SITE / "megatron/core/datasets/helpers.cpp", datasets)
    fault, fix = dataset_helper.examine(datasets)
    assert "no Makefile" in fault
    venvs.run("bash", "-c", fix.partition("run: ")[2])
    assert dataset_helper.examine(datasets) == ("", "")
    venvs.run(sys.executable, "-c", "from helpers_cpp import build_blending_indices", cwd=datasets)


def test_a_checkout_is_told_what_its_make_lacks(tmp_path, monkeypatch):
    (tmp_path / "Makefile").touch()
    monkeypatch.setenv("PATH", "")
    assert dataset_helper.examine(tmp_path)[1] == "Install make, g++, python3-config on the nodes."
