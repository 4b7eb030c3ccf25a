"""Answer install.sh's questions about the image's packages, with one item on each line."""

import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Iterator

_NVIDIA_BUILDS = re.compile(r"torch|numpy|(pytorch-)?triton|apex|(transformer-engine|flash-attn).*")
_RESILIENCY = "nvidia-resiliency-ext"


def _installed() -> dict[str, str]:
    names = {found.name for found in importlib.metadata.distributions() if found.name}
    return {name.lower().replace("_", "-"): importlib.metadata.version(name) for name in names}


def kept() -> Iterator[str]:
    """Yield a pin for each of NVIDIA's builds, which pip must not replace."""
    for name, version in sorted(_installed().items()):
        if _NVIDIA_BUILDS.fullmatch(name):
            yield f"{name}=={version}"


def needed() -> Iterator[str]:
    """Yield hotpath's requirements, without triton if the image has it.

    The image's triton has another package name, so pip would install a second one over it.
    """
    for requirement in importlib.metadata.requires("megatron-hotpath") or ():
        provided = requirement.startswith("triton") and importlib.util.find_spec("triton")
        if "extra ==" not in requirement and not provided:
            yield requirement


def harmful() -> Iterator[str]:
    """Yield the packages to uninstall: nvidia-resiliency-ext, if it is older than 0.6.

    Megatron Core 0.17 and later cannot be imported beside such a version, but can without any.
    """
    from packaging.version import Version

    version = _installed().get(_RESILIENCY)
    if version and Version(version) < Version("0.6.0"):
        yield _RESILIENCY


def root() -> Iterator[str]:
    """Yield the folder that holds the installed `megatron` package."""
    yield str(importlib.metadata.distribution("megatron-core").locate_file(""))


if __name__ == "__main__":
    for line in {f.__name__: f for f in (kept, needed, harmful, root)}[sys.argv[1]]():
        print(line)
