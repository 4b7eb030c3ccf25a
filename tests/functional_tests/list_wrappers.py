"""Installs hotpath before or after Megatron's import, and writes what each of its names holds."""

import json
import sys
from pathlib import Path

from megatron import hotpath
from megatron.hotpath.job.patches import cpu

cpu.prepare()
if sys.argv[1] == "before":
    hotpath.install()
import megatron.training  # noqa: E402, F401

hotpath.install()

from megatron.hotpath.engine import current  # noqa: E402


def chain(function):
    while hasattr(function, "__code__"):
        yield f"{Path(function.__code__.co_filename).name}:{function.__code__.co_qualname}"
        function = getattr(function, "__wrapped__", None)


current.engine.choose("megatron.training.training")
found = {status.patch.name: status.state for status in current.statuses()}
for module_name, module in list(sys.modules.items()):
    if module_name.startswith(("megatron.core", "megatron.training")):
        for name, value in vars(module).items():
            if isinstance(value, type(chain)) and "hotpath" in value.__code__.co_filename:
                found[f"{module_name}:{name}"] = list(chain(value))
Path(f"{sys.argv[1]}.json").write_text(json.dumps(found))
