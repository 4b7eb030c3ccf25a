"""Run as a script: `probe.py RESULTS FALLBACK_PATH NAME...` tries each name and appends a line.

It needs only the standard library, as what it looks at may be another copy of hotpath, or none.
"""

import importlib
import importlib.util
import json
import os
import sys
import traceback
import warnings
from typing import Any


def _library(name: str) -> dict[str, Any]:
    importlib.import_module(name)
    package = sys.modules[name.partition(".")[0]]
    return {"version": str(getattr(package, "__version__", "")), "path": package.__file__ or ""}


def _gpus() -> dict[str, Any]:
    import torch

    with warnings.catch_warnings(record=True) as caught:  # where torch reports an old driver
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = map(torch.cuda.get_device_properties, range(count))
    return {
        "cuda": torch.version.cuda,
        "built_for": torch.cuda.get_arch_list(),
        "why_none": str(caught[0].message) if caught and not count else "",
        "devices": [
            {
                "name": c.name,
                "capability": [c.major, c.minor],
                "memory_bytes": c.total_memory,
                "pci": [getattr(c, f"pci_{part}_id", -1) for part in ("domain", "bus", "device")],
            }
            for c in cards
        ],
    }


def _location() -> dict[str, Any]:
    spec = importlib.util.find_spec("megatron.core")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'megatron.core'", name="megatron")
    return {
        "path": os.path.dirname(spec.origin),
        "has_training": importlib.util.find_spec("megatron.training") is not None,
    }


def _patches() -> dict[str, Any]:
    survey: dict[str, Any] = importlib.import_module("megatron.hotpath.commands.patches").survey()
    return survey


def _attempt(name: str) -> dict[str, Any]:
    special = {"gpus": _gpus, "location": _location, "patches": _patches}
    try:
        return {"details": special[name]() if name in special else _library(name)}
    except Exception as raised:
        # An error of ours wraps the one that says where the trouble is.
        ours = type(raised).__module__.startswith("megatron.hotpath")
        error = raised.__context__ if ours and raised.__context__ else raised
        absent = isinstance(error, ModuleNotFoundError) and error.name == name.partition(".")[0]
        frames = traceback.extract_tb(error.__traceback__)
        last = [frame for frame in frames if not frame.filename.startswith("<")][-1]
        where = "" if last.filename == __file__ else f" ({last.filename}:{last.lineno})"
        return {"error": f"{type(error).__name__}: {error}{where}", "absent": absent}


def main() -> None:
    results, fallback, *names = sys.argv[1:]
    del sys.argv[1:]
    sys.path = [os.getcwd(), *sys.path]  # as for a training script in this folder
    if fallback not in sys.path:
        sys.path.append(fallback)
    if os.path.isdir(bundled := os.path.join(fallback, "megatron/hotpath/_bundled")):
        sys.path.append(bundled)
    for name in names:
        line = json.dumps(_attempt(name))
        with open(results, "a") as file:
            print(line, file=file)
    os._exit(0)  # a broken library can hang or crash in its clean-up too


if __name__ == "__main__":
    main()
