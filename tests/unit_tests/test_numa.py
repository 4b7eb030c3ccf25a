"""A two-socket machine is absent here, so its /sys is written out."""

import dataclasses
import os

import msgspec
import pytest

from megatron.hotpath.analysis.diagnosis.diagnose import diagnose
from megatron.hotpath.analysis.sources.records.reader import load_run
from megatron.hotpath.base import numa
from megatron.hotpath.doctor import problems
from tests import recipes, records, venvs
from tests.unit_tests.doctor.test_doctor import node


def test_nodes_come_from_the_kernel(tmp_path, monkeypatch):
    files = {f"devices/system/node/node{cpu // 8}/cpu{cpu}": "" for cpu in range(24)}
    files["bus/pci/devices/0000:dc:00.0/numa_node"] = "1\n"
    files["bus/pci/devices/0001:0a:00.0/numa_node"] = "-1\n"
    venvs.write_files(tmp_path, files)
    monkeypatch.setattr(numa, "SYS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {1, 17, 18})
    assert numa.allowed_nodes() == (0, 2)
    assert [numa.node_of(*at) for at in [(0, 0xDC, 0), (1, 10, 0), (0, 0, 0)]] == [1, None, None]


@pytest.mark.parametrize(
    ("gpu_nodes", "cpu_nodes", "expected"),
    [
        ([0, 0, 1, 1], (0, 1), ["numa-unbound"]),
        ([0, 0, 1, 1], (0,), ["numa-cut-off"]),
        ([1, 1], (1,), []),
        ([None, None], (0, 1), []),
    ],
)
def test_doctor(gpu_nodes, cpu_nodes, expected):
    machine = dataclasses.replace(node(), gpu_nodes=gpu_nodes, cpu_nodes=cpu_nodes)
    assert [problem.name for problem in problems.find(machine, [])] == expected


def test_doctor_advises_torchruns_option_only_where_torch_has_it():
    def fix(version):
        machine = dataclasses.replace(node(), gpu_nodes=[0, 1], cpu_nodes=(0, 1))
        machine.libraries["torch"] = dataclasses.replace(
            machine.libraries["torch"], version=version
        )
        return problems.find(machine, [])[0].fix

    assert "--numa-binding" in fix("2.9.0") and "--numa-binding" not in fix("2.8.0a0")


def test_the_report_names_the_ranks_that_are_not_bound(tmp_path):
    run = load_run(records.write(tmp_path))
    assert diagnose(run).warnings == []
    places = [(0, (0,)), (0, (0, 1)), (1, (0,)), (None, (0, 1))]
    starts = [
        msgspec.structs.replace(start, gpu_node=gpu, cpu_nodes=cpus)
        for start, (gpu, cpus) in zip(run.starts, places, strict=True)
    ]
    (warning,) = diagnose(dataclasses.replace(run, starts=starts)).warnings
    assert "ranks 1-2." in warning and "--numa-binding" in warning


@pytest.mark.parametrize(("mode", "expected"), [("socket", "socket"), ("none", None)])
def test_the_examples_pass_torchrun_its_own_option(tmp_path, mode, expected):
    from torch.distributed.run import parse_args

    words = recipes.torchrun_arguments(tmp_path, "train_8b.sh", NUMA_BINDING=mode)
    assert parse_args(words[2:]).numa_binding == expected
