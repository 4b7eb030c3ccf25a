"""Bring the packages for tools/gpu_check.sh to a machine that has torch and no network.

    python tools/gpu_packages.py download WHEELS       # with a network, and the same Python version
    python tools/gpu_packages.py unpack WHEELS TARGET  # on that machine: only what it lacks

It uses the standard library alone, and installs nothing into the machine's own Python.
"""

import argparse
import importlib.metadata
import subprocess
import sys
import zipfile
from pathlib import Path

CONSTRAINTS = Path(__file__).resolve().parents[1] / "constraints.txt"
CORE = "megatron-core"  # downloaded without its requirements, which include torch
NEEDED = """
    jinja2 msgspec numpy nvtx packaging psutil pytest pytest-timeout pyyaml rich tensorboard
""".split()


def _installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))


def download(wheels: Path) -> None:
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary", ":all:"]
    pip += ["--constraint", str(CONSTRAINTS), "--dest", str(wheels)]
    subprocess.run([*pip, "--no-deps", CORE], check=True)
    subprocess.run([*pip, *NEEDED], check=True)


def unpack(wheels: Path, target: Path) -> None:
    """Unpack into `target` the wheels of the packages that this Python lacks.

    `target` must be on the Python path, so that what was unpacked counts as installed.
    """
    lacking = [w for w in sorted(wheels.glob("*.whl")) if not _installed(w.name.partition("-")[0])]
    for wheel in lacking:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(target)
    if missing := [name for name in (CORE, *NEEDED) if not _installed(name)]:
        sys.exit(
            f"This Python lacks {', '.join(missing)}. Install them, or run "
            f"`tools/gpu_check.sh wheels` where there is a network, and bring {wheels} along."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["download", "unpack"])
    parser.add_argument("folders", nargs="+", type=Path)
    options = parser.parse_args()
    (download if options.action == "download" else unpack)(*options.folders)


if __name__ == "__main__":
    main()
