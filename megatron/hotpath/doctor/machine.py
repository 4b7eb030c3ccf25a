"""Collect the facts about this machine, by running probe.py in child processes."""

import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron.hotpath.base import numa
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.doctor import dataset_helper
from megatron.hotpath.vendoring import package, switch, upstream

# Each package's name, and the module to import to see that the package works.
LIBRARIES = {
    "torch": "torch",
    "transformer-engine": "transformer_engine.pytorch",
    "apex": "apex.optimizers",
    "flash-attn": "flash_attn",
    "nvidia-resiliency-ext": "nvidia_resiliency_ext",
    "triton": "triton",
    "numpy": "numpy",
    "pyyaml": "yaml",
    "psutil": "psutil",
    "tensorboard": "tensorboard",
    "msgspec": "msgspec",
    "nvtx": "nvtx",
}
_LOOP = "megatron.training.training"
_TIMEOUT_SECONDS = 300  # a first import from a busy network filesystem takes minutes


@dataclass(frozen=True)
class ProbeResult:
    """The result of one probe: a line that probe.py wrote."""

    details: dict[str, Any] = field(default_factory=dict)
    error: str = ""
    absent: bool = False  # the package is not installed at all


@dataclass(frozen=True)
class Library:
    state: str  # ok, absent or broken
    version: str = ""
    path: str = ""
    error: str = ""


@dataclass(frozen=True)
class Megatron:
    version: str = ""
    path: str = ""  # of megatron/core; empty if there is none
    error: str = ""  # why Core, or its training loop, cannot be imported
    installed_version: str = ""  # what pip lists, which a checkout can shadow
    switched_on: bool = False  # enable-hotpath.diff is applied, so any script runs patched
    has_training: bool = True
    helper_fault: str = ""  # why the datasets' C++ helper will not load or build
    helper_fix: str = ""


@dataclass(frozen=True)
class Machine:
    megatron: Megatron
    libraries: Mapping[str, Library]
    gpus: ProbeResult
    patches: Sequence[Mapping[str, Any]]
    environ: Mapping[str, str]
    gpu_nodes: Sequence[int | None] = ()  # each GPU's NUMA node
    cpu_nodes: tuple[int, ...] = ()  # the NUMA nodes that a job started from here may run on
    outdated_hotpath: str = ""  # the folder of a copy that a job would import, if too old to survey


def examine() -> Machine:
    # Use two processes: with HOTPATH_DEVICE=cpu the patches hide the GPU libraries, and must be
    # installed before those are imported.
    groups = [[*LIBRARIES.values(), "gpus"], ["location", "patches"]]
    with ThreadPoolExecutor() as pool:
        tried = {name: one for group in pool.map(_probe, groups) for name, one in group.items()}
    return Machine(
        megatron=_megatron(tried["location"], tried["patches"]),
        libraries={name: _library(name, tried[module]) for name, module in LIBRARIES.items()},
        gpus=tried["gpus"],
        patches=tried["patches"].details.get("patches", []),
        environ=os.environ,
        gpu_nodes=[numa.node_of(*card["pci"]) for card in tried["gpus"].details.get("devices", [])],
        cpu_nodes=numa.allowed_nodes(),
        outdated_hotpath=tried["patches"].details.get("outdated_hotpath", ""),
    )


def _probe(names: list[str]) -> dict[str, ProbeResult]:
    """Run the named probes in a child process, and return the result of each.

    A probe that crashes or hangs the child gets that as its error, and a new child runs the rest.
    """
    with tempfile.NamedTemporaryFile("r") as results:
        script, fallback = Path(__file__).with_name("probe.py"), package.SOURCE.parent.parent
        command = [sys.executable, "-P", str(script), results.name, str(fallback), *names]
        try:
            child = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS
            )
            code, stderr = child.returncode, child.stderr.decode(errors="replace").splitlines()
            how = signal.strsignal(-code) if code < 0 else stderr[-1] if stderr else f"exit {code}"
            ending = f"the import ended its process: {how}"
        except subprocess.TimeoutExpired:
            ending = f"the import did not end in {_TIMEOUT_SECONDS} s"
        tried = {
            n: ProbeResult(**json.loads(line)) for n, line in zip(names, results, strict=False)
        }
    if rest := names[len(tried) :]:
        tried[rest[0]] = ProbeResult(error=ending)
        tried |= _probe(rest[1:]) if rest[1:] else {}
    return tried


def _installed_version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _library(name: str, result: ProbeResult) -> Library:
    if result.absent:
        return Library("absent")
    version = result.details.get("version") or _installed_version(name)
    state = "broken" if result.error else "ok"
    return Library(state, version, os.path.dirname(result.details.get("path", "")), result.error)


def _megatron(location: ProbeResult, patches: ProbeResult) -> Megatron:
    if location.error:
        return Megatron(error=location.error)
    core = Path(location.details["path"])
    has_training = location.details["has_training"]
    error = patches.error
    if has_training and (loop_error := patches.details.get("import_errors", {}).get(_LOOP)):
        error = f"cannot import {_LOOP}: {loop_error}"
    try:
        switched_on = switch.is_on((core / "__init__.py").read_bytes())
    except UsageError:  # the file is not valid Python, which the import's error reports
        switched_on = False
    helper = dataset_helper.examine(core / "datasets")
    return Megatron(
        version=upstream.version(core.parents[1]),
        path=str(core),
        error=error,
        installed_version=_installed_version("megatron-core"),
        switched_on=switched_on,
        has_training=has_training,
        helper_fault=helper.fault,
        helper_fix=helper.fix,
    )
