"""Find the combinations of packages, GPUs and settings that are known to go wrong."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatron.hotpath.base import cores, numa
from megatron.hotpath.base.cores import release
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.doctor.filesystems import MetadataCost
from megatron.hotpath.doctor.machine import Machine

_SLOW_US = 100  # a local disk takes a few microseconds, and a trip over the network this long


class _IfMissing(NamedTuple):
    effect: str
    fatal: bool


_NO_IMPORT = _IfMissing("Megatron cannot be imported", fatal=True)
# The packages that a job needs. The GPU libraries are optional.
_NEEDED = {
    "torch": _IfMissing("nothing runs", fatal=True),
    "numpy": _NO_IMPORT,
    "pyyaml": _NO_IMPORT,
    "psutil": _IfMissing("saving a checkpoint fails", fatal=True),
    "msgspec": _IfMissing("the step record cannot be written", fatal=False),
    "tensorboard": _IfMissing("--tensorboard-dir gets no events", fatal=False),
    "nvtx": _IfMissing("coloured NVTX ranges fail", fatal=False),
}
_BUILT_ON_TORCH = ("transformer-engine", "apex", "flash-attn")
_ATTENTION_VARIABLES = ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN")


@dataclass(frozen=True)
class Problem:
    name: str
    what: str
    fix: str
    fatal: bool = False  # a job would fail


def find(machine: Machine, costs: Sequence[MetadataCost]) -> list[Problem]:
    """Return every problem with its fix, the fatal problems first."""
    found = [*_libraries(machine), *_megatron(machine), *_gpus(machine), *_filesystems(costs)]
    found += _numa(machine)
    if machine.megatron.error:
        explained = any(problem.fatal for problem in found)
        fix = "Fix the problems above first." if explained else "Fix what the error names."
        fix = fix if machine.megatron.path else "pip install megatron-core"
        what = f"Megatron does not start: {machine.megatron.error}"
        found.append(Problem("megatron-import", what, fix, fatal=True))
    return sorted(found, key=lambda problem: not problem.fatal)


def _libraries(machine: Machine) -> Iterator[Problem]:
    libraries, core = machine.libraries, release(machine.megatron.version)
    needed = _NEEDED | ({"triton": _NO_IMPORT} if core >= (0, 18) else {})
    for name, (effect, fatal) in needed.items():
        library = libraries[name]
        if library.state != "ok":
            what = f"{name} is {library.state}, so {effect}. {library.error}".strip()
            yield Problem(f"no-{name}", what, f"pip install {name}", fatal)

    for name in _BUILT_ON_TORCH:
        library = libraries[name]
        if "No module named 'apex.optimizers'" in library.error or (
            name == "apex" and re.search("pyramid|cryptacular|velruse", library.error)
        ):
            what = "This apex is an unrelated web toolkit from PyPI, not NVIDIA's."
            yield Problem("wrong-apex", what, "pip uninstall apex. NGC images have NVIDIA's.")
        elif library.state == "broken":
            what = f"{name} is installed but cannot be imported: {library.error}"
            fix = (
                "Run this on a GPU node, where the driver is."
                if "libcuda.so" in library.error
                else f"Rebuild {name} for this torch and CUDA, or uninstall it."
            )
            yield Problem(f"broken-{name}", what, fix)

    torch_version = libraries["torch"].version
    if release(torch_version) >= (2, 16) and () < core < (0, 21):
        what = f"torch {torch_version} has no torch.jit.script, which this Core imports."
        fix = "Use Core 0.21 or later, or pip install 'torch<2.16'."
        yield Problem("new-torch", what, fix, fatal=True)
    resiliency = libraries["nvidia-resiliency-ext"]
    if core >= (0, 17) and () < release(resiliency.version) < (0, 6):
        what = f"Core 0.17 and later refuse nvidia-resiliency-ext {resiliency.version}."
        fix = "pip uninstall nvidia-resiliency-ext, or upgrade it to 0.6."
        yield Problem("old-resiliency", what, fix, fatal=True)
    te = libraries["transformer-engine"]
    if te.state == "ok" and () < release(te.version) < (2, 6):
        what = (
            f"Transformer Engine {te.version} lacks make_weak_ref, so Megatron cannot use "
            "--cuda-graph-impl local or transformer_engine."
        )
        fix = "For those, use Transformer Engine 2.6 or later, as in NGC's 25.09 image."
        yield Problem("old-engine", what, fix)


def _megatron(machine: Machine) -> Iterator[Problem]:
    megatron = machine.megatron
    if not megatron.path:
        return
    if not cores.OLDEST <= release(megatron.version) <= cores.NEWEST:
        what = f"hotpath is tested on {cores.TESTED}, and this is {megatron.version}."
        yield Problem("untested-core", what, "Compare losses with --hotpath-disable all.")
    if megatron.installed_version and not megatron.installed_version.startswith(megatron.version):
        what = f"pip has Core {megatron.installed_version}, but {megatron.path} shadows it."
        fix = "To use pip's Core, run from another folder, or take the checkout off PYTHONPATH."
        yield Problem("shadowed-core", what, fix)
    if not megatron.has_training:
        what = "There is no megatron.training: the wheels before 0.17 hold only the library."
        yield Problem("no-training", what, "Train from a checkout, or upgrade megatron-core.")
    if megatron.helper_fault:
        what = f"The datasets' C++ helper cannot load: {megatron.helper_fault}."
        yield Problem("dataset-helper", what, megatron.helper_fix, fatal=True)
    if machine.outdated_hotpath:
        what = (
            f"A job here would import an older hotpath, from {machine.outdated_hotpath}, "
            "so the patches were not checked."
        )
        fix = "Upgrade that copy: run `hotpath vendor --apply` on its tree."
        yield Problem("old-hotpath", what, fix)
    for patch in machine.patches:
        if patch["state"] == "skipped" and megatron.has_training:
            what = f"The patch {patch['name']} cannot apply: {patch['detail']}."
            fix = "Training works without it. `hotpath patches` says what it would do."
            yield Problem("skipped-patch", what, fix)


def _gpus(machine: Machine) -> Iterator[Problem]:
    environ, gpus, libraries = machine.environ, machine.gpus.details, machine.libraries
    if environ.get("HOTPATH_DEVICE") == "cpu" or libraries["torch"].state != "ok":
        return
    if not gpus.get("devices"):
        why = machine.gpus.error or gpus.get("why_none") or ""
        why = why or ("" if gpus.get("cuda") else "It was built without CUDA.")
        fix = "Run this on a GPU node, or train with --hotpath-device cpu."
        yield Problem("no-gpu", f"torch sees no GPU. {why}".strip(), fix)
    built = [int(m[1]) for arch in gpus.get("built_for", []) if (m := re.match(r"sm_(\d+)", arch))]
    for name, major in {d["name"]: d["capability"][0] for d in gpus.get("devices", [])}.items():
        if built and major not in {arch // 10 for arch in built}:
            what = f"This torch has no kernels built for the {name} (compute capability {major})."
            fix = "Use a torch built for this GPU, or an NGC image that has one."
            yield Problem("gpu-not-built-for", what, fix)

    if libraries["transformer-engine"].state != "ok":
        return
    off = [name for name in _ATTENTION_VARIABLES if environ.get(name) == "0"]
    if "NVTE_FUSED_ATTN" in off and libraries["flash-attn"].state != "ok":
        what = "NVTE_FUSED_ATTN=0 and no flash-attn leave Transformer Engine no fast attention."
        yield Problem("no-fast-attention", what, "Install flash-attn, or unset the variable.")
    elif off:
        what = f"With {off[0]}=0, Megatron's default --attention-backend auto fails an assertion."
        fix = "Unset the variable: Megatron sets it from --attention-backend."
        yield Problem("attention-variable", what, fix)


def _numa(machine: Machine) -> Iterator[Problem]:
    allowed = machine.cpu_nodes
    unbound = {
        i: node for i, node in enumerate(machine.gpu_nodes) if numa.is_unbound(node, allowed)
    }
    if cut_off := [gpu for gpu, node in unbound.items() if node not in allowed]:
        what = f"A job started here gets no CPU on the NUMA node of {name_numbers('GPU', cut_off)}."
        fix = "Ask for the whole node, as with Slurm's --exclusive. Until then, binding fails."
        yield Problem("numa-cut-off", what, fix)
    elif unbound:
        what = (
            f"Unless its launcher binds it, a rank may run on "
            f"{name_numbers('NUMA node', allowed)}, away from its GPU."
        )
        fix = numa.ADVICE
        if () < release(machine.libraries["torch"].version) < (2, 9):
            fix = "Start each rank under numactl: torchrun binds ranks only from torch 2.9."
        yield Problem("numa-unbound", what, fix)


def _filesystems(costs: Sequence[MetadataCost]) -> Iterator[Problem]:
    for cost in costs:
        if (slowest := max(cost.stat_us, cost.lookup_us)) > _SLOW_US:
            what = f"A metadata call takes {slowest:,.0f} us at {cost.path} ({cost.type})."
            fix = (
                "See whether it can feed the GPUs, with `hotpath storage`."
                if cost.holds == "data"
                else "Keep code in the image or on a local disk: every rank's import pays this."
            )
            yield Problem("slow-metadata", what, fix)
