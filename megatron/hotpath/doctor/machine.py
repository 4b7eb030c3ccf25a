"""The facts about this machine that `hotpath doctor` shows and judges."""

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

# Name -> the module whose import shows that it works.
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
_PATIENCE_SECONDS = 300  # a first import from a busy network filesystem takes minutes


@dataclass(frozen=True)
class Trial:
    details: dict[str, Any] = field(default_factory=dict)
    error: str = ""
    absent: bool = False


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
    error: str = ""  # why it, or its training loop, cannot be imported
    installed_version: str = ""  # by pip, which a checkout can shadow
    switched_on: bool = False  # with the diff, so that any script runs patched
    has_training: bool = True
    helper_fault: str = ""  # why the datasets' C++ helper will not load or build
    helper_fix: str = ""


@dataclass(frozen=True)
class Machine:
    megatron: Megatron
    libraries: Mapping[str, Library]
    gpus: Trial
    patches: Sequence[Mapping[str, Any]]
    environ: Mapping[str, str]
    gpu_nodes: Sequence[int | None] = ()  # each GPU's NUMA node
    cpu_nodes: tuple[int, ...] = ()  # those that a job started from here may run on


def examine() -> Machine:
    # Apart: with HOTPATH_DEVICE=cpu the patches must come before the GPU libraries, and hide them.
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
    )


def _probe(names: list[str]) -> dict[str, Trial]:
    """A name that crashes or hangs the child is blamed, and a new child takes the rest."""
    with tempfile.NamedTemporaryFile("r") as results:
        script, fallback = Path(__file__).with_name("probe.py"), package.SOURCE.parent.parent
        command = [sys.executable, "-P", str(script), results.name, str(fallback), *names]
        try:
            child = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE_SECONDS
            )
            code, said = child.returncode, child.stderr.decode(errors="replace").splitlines()
            how = signal.strsignal(-code) if code < 0 else said[-1] if said else f"exit {code}"
            ending = f"the import ended its process: {how}"
        except subprocess.TimeoutExpired:
            ending = f"the import did not end in {_PATIENCE_SECONDS} s"
        tried = {n: Trial(**json.loads(line)) for n, line in zip(names, results, strict=False)}
    if rest := names[len(tried) :]:
        tried[rest[0]] = Trial(error=ending)
        tried |= _probe(rest[1:]) if rest[1:] else {}
    return tried


def _installed_version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _library(name: str, attempt: Trial) -> Library:
    if attempt.absent:
        return Library("absent")
    version = attempt.details.get("version") or _installed_version(name)
    state = "broken" if attempt.error else "ok"
    return Library(state, version, os.path.dirname(attempt.details.get("path", "")), attempt.error)


def _megatron(location: Trial, patches: Trial) -> Megatron:
    if location.error:
        return Megatron(error=location.error)
    core = Path(location.details["path"])
    has_training = location.details["has_training"]
    failed = [w for w in patches.details.get("warnings", []) if "megatron.training.training:" in w]
    try:
        switched_on = switch.is_on((core / "__init__.py").read_bytes())
    except UsageError:  # not even Python, as the failed import will say
        switched_on = False
    helper_fault, helper_fix = dataset_helper.examine(core / "datasets")
    return Megatron(
        version=upstream.version(core.parents[1]),
        path=str(core),
        error=patches.error or (failed[0] if failed and has_training else ""),
        installed_version=_installed_version("megatron-core"),
        switched_on=switched_on,
        has_training=has_training,
        helper_fault=helper_fault,
        helper_fix=helper_fix,
    )
