"""Whether Megatron's C++ helper for datasets will load or build, and how to make it."""

import importlib.util
import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path


def examine(datasets: Path) -> tuple[str, str]:
    """The fault and its fix, or two empty strings."""
    helper = datasets / f"helpers_cpp{sysconfig.get_config_var('EXT_SUFFIX')}"
    if (datasets / "Makefile").exists():
        return _with_make(datasets, built=helper.exists())
    if helper.exists():
        return "", ""
    fault, source = f"there is no {helper}, and no Makefile to build it", datasets / "helpers.cpp"
    if not source.exists():
        return fault, f"Restore {source}, or install or copy this Megatron again."
    python = shlex.quote(sys.executable)
    build = shlex.join(
        ["c++", "-O3", "-shared", "-fPIC", "-std=c++17", str(source), "-o", str(helper)]
    )
    return fault, f"Install pybind11 with pip, then run: {build} $({python} -m pybind11 --includes)"


def _with_make(datasets: Path, built: bool) -> tuple[str, str]:
    """A checkout runs make at every start, which builds the helper the first time."""
    tools = ["make"] if built else ["make", "g++", "python3-config"]
    lacking = [tool for tool in tools if not shutil.which(tool)]
    fixes = [f"Install {', '.join(lacking)} on the nodes."] if lacking else []
    if not built and not importlib.util.find_spec("pybind11"):
        lacking.append("pybind11")
        fixes.append("pip install pybind11.")
    if not built and not os.access(datasets, os.W_OK):
        lacking.append("write permission")
        fixes.append(f"As a user who can write there, run: make -C {shlex.quote(str(datasets))}")
    fault = f"start-up runs make in {datasets}, and lacks {', '.join(lacking)}"
    return (fault, " ".join(fixes)) if lacking else ("", "")
