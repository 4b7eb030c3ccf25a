"""Copy hotpath into a tree, with every package it needs beyond those of torch and Megatron."""

import importlib.metadata
import shutil
from pathlib import Path

from megatron.hotpath import __version__
from megatron.hotpath.base.errors import HotpathError
from megatron.hotpath.vendoring.upstream import copy_package

SOURCE = Path(__file__).parent.parent
FOLDER = "megatron/hotpath"

# A job needs msgspec and nvtx, and the commands need rich. Torch and Core bring jinja2 and numpy.
_BUNDLED = ("msgspec", "nvtx", "rich")
# `is_a_copy` recognises the trees of earlier releases by this exact text.
_FOOTER = """

# Added by `hotpath vendor`: packages for a machine that lacks them. Its own come first.
import sys

sys.path.append(f"{__path__[0]}/_bundled")
"""


# The tree's own .gitignore, such as Megatron-LM's, must not keep our files out of a commit.
_GITIGNORE = "!*\n__pycache__/\n"


def is_a_copy(folder: Path) -> bool:
    """Return whether `hotpath vendor` wrote this hotpath, rather than pip or a git checkout."""
    init = folder / "__init__.py"
    return init.is_file() and _FOOTER in init.read_text(errors="replace")


def copy_hotpath(tree: Path) -> dict[str, str]:
    """Copy hotpath and the bundled packages into `tree`, and return the version of each."""
    from packaging.requirements import Requirement  # `hotpath doctor` must start without it

    target = tree / FOLDER
    copy_package(SOURCE, target)
    shutil.rmtree(target / "simgpu", ignore_errors=True)  # a real job must not be able to load it
    init = target / "__init__.py"
    init.write_text(init.read_text().removesuffix(_FOOTER) + _FOOTER)
    (target / ".gitignore").write_text(_GITIGNORE)

    bundled = target / "_bundled"
    shutil.rmtree(bundled, ignore_errors=True)  # present if SOURCE is itself a vendored copy
    bundled.mkdir()
    (bundled / ".gitignore").write_text("# Built for one Python and one kind of CPU.\n*\n")
    versions = {"megatron-hotpath": __version__}
    waiting = list(_BUNDLED)
    while waiting:
        name = waiting.pop(0)
        if name not in versions:
            distribution = _copy_distribution(name, bundled)
            versions[name] = distribution.version
            needs = map(Requirement, distribution.requires or ())
            waiting += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
    return versions


def _copy_distribution(name: str, folder: Path) -> importlib.metadata.Distribution:
    """Copy an installed package into `folder`, with its metadata, which holds its licence."""
    found = next(iter(importlib.metadata.distributions(name=name)), None)
    if found is None or not found.files:
        raise HotpathError(f"cannot copy {name} into the tree; install it with pip first")
    for file in found.files:
        if not {"..", "__pycache__"}.intersection(file.parts):  # ".." leads to its scripts
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file.locate(), folder / file)
    return found
