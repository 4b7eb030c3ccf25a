"""Find and copy the Megatron Core that Python would import here, without importing it."""

import importlib.metadata
import importlib.util
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from megatron.hotpath.base.errors import HotpathError, UsageError
from megatron.hotpath.vendoring.manifest import files_under

LICENSE = "LICENSE"
NOTICE = "LICENSE-MISSING.txt"
_REPOSITORY = "https://github.com/NVIDIA/Megatron-LM"


class LicenceFile(NamedTuple):
    name: str
    content: bytes


def find_root() -> Path:
    """Return the folder that holds megatron/core: site-packages, or a checkout."""
    spec = importlib.util.find_spec("megatron.core")
    if spec is None or spec.origin is None:
        raise HotpathError("Megatron Core is not installed; pip install megatron-core")
    return Path(spec.origin).parents[2]


def version(root: Path) -> str:
    """Read Core's version from its source. Metadata is wrong where a checkout shadows a wheel."""
    path = root / "megatron/core/package_info.py"
    text = path.read_text(errors="replace") if path.is_file() else ""
    return ".".join(re.findall(r"^(?:MAJOR|MINOR|PATCH) *= *(\d+)", text, re.M)) or "unknown"


def _wheel(root: Path) -> importlib.metadata.Distribution | None:
    return next(
        iter(importlib.metadata.distributions(name="megatron-core", path=[str(root)])), None
    )


def copy_package(source: Path, target: Path) -> None:
    for path in files_under(source):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():  # a symbolic link to a folder
            copy_package(path, copy)
        else:
            shutil.copyfile(path, copy)


def copy_megatron(root: Path, tree: Path) -> None:
    """Copy Megatron's own packages from `root` into `tree`."""
    if tree.resolve().is_relative_to((root / "megatron").resolve()):
        raise UsageError(f"choose a folder outside {root / 'megatron'}, which is what gets copied")
    names = {path.name for path in (root / "megatron").iterdir() if path.is_dir()}
    if (wheel := _wheel(root)) and wheel.files:  # Bridge and Energon share the namespace
        names &= {file.parts[1] for file in wheel.files if file.match("megatron/*/__init__.py")}
    for name in names - {"hotpath", "__pycache__"}:
        copy_package(root / "megatron" / name, tree / "megatron" / name)


def licence(root: Path) -> LicenceFile:
    """Return Megatron's licence, or a notice that says where to find it if none was shipped."""
    wheel = _wheel(root)
    shipped = [
        Path(file.locate())
        for file in (wheel and wheel.files) or ()
        if file.parts[0].endswith(".dist-info") and file.name.upper().startswith("LICEN")
    ]
    if root.name not in ("site-packages", "dist-packages"):  # a LICENSE there could be anyone's
        shipped.append(root / LICENSE)
    if texts := [path.read_bytes() for path in shipped if path.is_file()]:
        return LicenceFile(LICENSE, b"\n".join(texts))

    declared = [
        f"    {key}: {value}\n"
        for key in ("License", "License-Expression", "Classifier")
        for value in (wheel.metadata.get_all(key, []) if wheel else [])
        if key != "Classifier" or value.startswith("License")
    ]
    notice = (
        f"megatron/, apart from megatron/hotpath, is NVIDIA's Megatron Core {version(root)}, with\n"
        "the lines that switch hotpath on added to megatron/core/__init__.py.\n\n"
        "The package that it was copied from holds no licence file. Its metadata says:\n\n"
        f"{''.join(declared) or '    nothing about a licence\n'}\n"
        f"The terms are in the file {LICENSE} of {_REPOSITORY}, at that\n"
        "release. Put a copy here before you pass this tree on.\n"
    )
    return LicenceFile(NOTICE, notice.encode())
