"""Check that Megatron's C++ helper for datasets will load or build, and say how to fix it."""

import importlib.util
import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple


class HelperCheck(NamedTuple):
    """What is wrong with the dataset helper. Both fields are empty if it will load or build."""

    fault: str = ""
    fix: str = ""


def examine(datasets: Path) -> HelperCheck:
    """Check the helper in `datasets`, which is the folder megatron/core/datasets."""
    helper = datasets / f"helpers_cpp{sysconfig.get_config_var('EXT_SUFFIX')}"
    if (datasets / "Makefile").exists():
        return _examine_checkout(datasets, built=helper.exists())
    if helper.exists():
        return HelperCheck()
    fault, source = f"there is no {helper}, and no Makefile to build it", datasets / "helpers.cpp"
    if not source.exists():
        return HelperCheck(fault, f"Restore {source}, or install or copy this Megatron again.")
    python = shlex.quote(sys.executable)
    build = shlex.join(
        ["c++", "-O3", "-shared", "-fPIC", "-std=c++17", str(source), "-o", str(helper)]
    )
    fix = f"Install pybind11 with pip, then run: {build} $({python} -m pybind11 --includes)"
    return HelperCheck(fault, fix)


def _examine_checkout(datasets: Path, built: bool) -> HelperCheck:
    """Check for what `make` needs. A checkout runs it at every start, and builds at the first."""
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
    return HelperCheck(fault, " ".join(fixes)) if lacking else HelperCheck()
