"""Run each named probe, and append its result to the file RESULTS as one line of JSON.

    probe.py RESULTS FALLBACK_PATH NAME...

A NAME is `gpus`, `location`, `patches`, or a module to import. FALLBACK_PATH holds the hotpath that
started this script. The script needs only the standard library, because a job in this folder may
import another copy of hotpath, or none.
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

    with warnings.catch_warnings(record=True) as caught:  # torch warns if the driver is too old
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
    from megatron import hotpath

    # A tree in the current folder can hold a copy from a release that has no such module.
    if not os.path.isfile(os.path.join(hotpath.__path__[0], "doctor", "survey.py")):
        hotpath.install()
        importlib.import_module("megatron.core")
        return {"outdated_hotpath": hotpath.__path__[0]}
    from megatron.hotpath.doctor.survey import survey_patches

    return survey_patches()


def _run_probe(name: str) -> dict[str, Any]:
    """Run one probe, and return the fields of its `machine.ProbeResult`."""
    special = {"gpus": _gpus, "location": _location, "patches": _patches}
    try:
        return {"details": special[name]() if name in special else _library(name)}
    except Exception as raised:
        # Behind one of hotpath's errors, report the original, which has the file and line.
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
        line = json.dumps(_run_probe(name))
        with open(results, "a") as file:
            print(line, file=file)
    os._exit(0)  # a broken library can hang or crash in its clean-up too


if __name__ == "__main__":
    main()
