"""Write a new Megatron tree with hotpath in it, or switch hotpath on or off in a checkout."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from megatron.hotpath.base import cores
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.staging import replace_all, staging_folder
from megatron.hotpath.vendoring import manifest, package, switch, upstream

_SCRIPT = "pretrain_gpt.py"


@dataclass(frozen=True)
class TreeChange:
    changed: list[str]  # paths from the root; empty if the tree was already as asked
    versions: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def write(root: Path) -> TreeChange:
    """Write a tree at `root` from the installed Megatron Core, with hotpath switched on.

    If `root` is a tree that this wrote before, megatron/ is replaced and the user's files stay.
    """
    before = manifest.read(root)
    if before and switch.TARGET in before.files:
        manifest.refuse_to_lose_edits(root, "megatron", before.files)
    elif os.path.lexists(root) and (not root.is_dir() or any(root.iterdir())):
        raise UsageError(
            f"{root} is not an empty folder; name a new one, or use --apply for your own checkout"
        )

    source = upstream.find_root()
    licence = upstream.licence(source)
    with staging_folder(root) as stage:
        upstream.copy_megatron(source, stage)
        (stage / switch.TARGET).write_bytes(switch.turned_on((stage / switch.TARGET).read_bytes()))
        versions = {"megatron-core": upstream.version(source), **package.copy_hotpath(stage)}
        files = manifest.hashes(stage, "megatron")
        (stage / manifest.NAME).write_bytes(manifest.render(versions, files))
        (stage / licence.name).write_bytes(licence.content)
        shutil.copyfile(package.SOURCE / "gpt/__main__.py", stage / _SCRIPT)

        # The user may have put their own script here, or the licence that the wheel lacks.
        names = ["megatron", manifest.NAME]
        names += [] if os.path.lexists(root / _SCRIPT) else [_SCRIPT]
        names += [] if os.path.lexists(root / upstream.LICENSE) else [licence.name]
        changed = _replace_changed(stage, root, names)

    warnings = cores.warnings_for(versions["megatron-core"])
    if not (root / upstream.LICENSE).exists():
        warnings.append(f"this Megatron Core came with no licence file: see {root / licence.name}")
    if not (root / "megatron/training").is_dir():
        warnings.append("this Megatron Core has no training loop; use --apply on a checkout")
    return TreeChange(changed, versions, warnings)


def apply(root: Path) -> TreeChange:
    """Copy hotpath into the checkout at `root`, and switch it on."""
    init = switch.turned_on(_read_init(root))
    before = _manifest_of_copy(root)
    versions = {"megatron-core": upstream.version(root)}
    ours = root / package.FOLDER
    installed_here = before is None and ours.exists() and ours.samefile(package.SOURCE)
    if not installed_here:
        if before is None and os.path.lexists(ours):
            raise UsageError(f"{ours} was not put there by hotpath vendor; move it away first")
        manifest.refuse_to_lose_edits(root, package.FOLDER, before.files if before else {})

    with staging_folder(root) as stage:
        names = []
        if not installed_here:  # otherwise `root` is site-packages, and pip owns hotpath's files
            versions |= package.copy_hotpath(stage)
            earlier = before.files if before else {}
            files = {k: v for k, v in earlier.items() if not k.startswith(f"{package.FOLDER}/")}
            files |= manifest.hashes(stage, package.FOLDER)
            (stage / manifest.NAME).write_bytes(manifest.render(versions, files))
            names = [manifest.NAME, package.FOLDER]
        _stage_init(stage, root, init)
        # Write `core/__init__.py` last and remove it first, so that it never imports a hotpath
        # that is not there. `replace_all` does that for the last name.
        changed = _replace_changed(stage, root, [*names, switch.TARGET])
    return TreeChange(changed, versions, cores.warnings_for(versions["megatron-core"]))


def revert(root: Path) -> TreeChange:
    """Switch hotpath off in the checkout at `root`, and remove the copy that `apply` made."""
    init = switch.turned_off(_read_init(root))
    names = []
    if before := _manifest_of_copy(root):
        manifest.refuse_to_lose_edits(root, package.FOLDER, before.files)
        names += [package.FOLDER, manifest.NAME]
    with staging_folder(root) as stage:
        _stage_init(stage, root, init)
        return TreeChange(_replace_changed(stage, root, [*names, switch.TARGET]))


def _manifest_of_copy(root: Path) -> manifest.Manifest | None:
    """Return the manifest of the tree's copy of hotpath, or None if it holds no copy."""
    found = manifest.read(root)
    if found is None and package.is_a_copy(root / package.FOLDER):
        raise UsageError(
            f"{root / manifest.NAME} is missing, so your own changes to {package.FOLDER} cannot be "
            "told from ours; restore it, or move that folder out of the tree and run this again"
        )
    return found


def _read_init(root: Path) -> bytes:
    path = root / switch.TARGET
    if not path.is_file():
        raise UsageError(f"there is no {path}; name the top folder of a Megatron-LM checkout")
    if not path.resolve().is_relative_to(root.resolve()) or path.is_symlink():
        raise UsageError(f"{path} is a link to {path.resolve()}; name the tree that holds it")
    return path.read_bytes()


def _stage_init(stage: Path, root: Path, content: bytes) -> None:
    """Stage `core/__init__.py` with its old mode. As root, give all of `stage` its old owner."""
    path = stage / switch.TARGET
    path.parent.mkdir(parents=True)
    path.write_bytes(content)
    shutil.copymode(root / switch.TARGET, path)
    if os.geteuid() == 0:  # as in a container that has a user's checkout mounted
        owner = (root / switch.TARGET).stat()
        for made in stage.rglob("*"):
            os.chown(made, owner.st_uid, owner.st_gid)


def _replace_changed(stage: Path, root: Path, names: list[str]) -> list[str]:
    """Replace the named files and folders that differ from the staged ones, and list them."""

    def content(tree: Path, name: str) -> object:
        return (
            (tree / name).read_bytes() if (tree / name).is_file() else manifest.hashes(tree, name)
        )

    changed = [name for name in names if content(stage, name) != content(root, name)]
    replace_all(stage, root, changed)
    return changed
