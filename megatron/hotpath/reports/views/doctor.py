"""The document that `hotpath doctor` shows."""

import platform
import shlex
import sys
from collections import Counter
from pathlib import Path

from megatron.hotpath import __version__
from megatron.hotpath.doctor.filesystems import Cost
from megatron.hotpath.doctor.machine import Machine
from megatron.hotpath.doctor.problems import Problem
from megatron.hotpath.reports import Document, Table


def describe(
    machine: Machine, costs: list[Cost], found: list[Problem], data_path: list[str]
) -> Document:
    libraries = [
        (name, one.state, one.version or None, one.path or None)
        for name, one in machine.libraries.items()
    ]
    patches = [(patch["name"], patch["state"], patch["detail"]) for patch in machine.patches]
    tables = [
        Table("Libraries", ("library", "state", "version", "from"), libraries),
        Table("Patches", ("patch", "state", "why"), patches),
        Table(
            "Metadata calls, in microseconds",
            ("holds", "path", "type", "stat", "worst stat", "new name"),
            [(c.holds, c.path, c.type, c.stat_us, c.worst_stat_us, c.lookup_us) for c in costs],
            "" if data_path else "Add --data-path PREFIX to time the data's filesystem too.",
        ),
        Table(
            "Problems",
            ("level", "problem", "fix"),
            [("fatal" if p.fatal else "warning", p.what, p.fix) for p in found],
        ),
    ]
    return Document(
        title=f"megatron-hotpath {__version__}, Python {platform.python_version()}",
        summary="\n".join([*_megatron_lines(machine), _gpu_line(machine), _verdict(found)]),
        tables=[table for table in tables if table.rows],
        next_command=_next(found, data_path),
        data={
            "hotpath": __version__,
            "python": {"version": platform.python_version(), "path": sys.executable},
            "megatron": machine.megatron,
            "libraries": machine.libraries,
            "cuda": machine.gpus.details.get("cuda"),
            "gpus": machine.gpus.details.get("devices", []),
            "patches": machine.patches,
            "filesystems": costs,
            "problems": found,
        },
    )


def _megatron_lines(machine: Machine) -> list[str]:
    megatron = machine.megatron
    if not megatron.path:
        return ["Megatron Core: not found"]
    root = shlex.quote(str(Path(megatron.path).parents[1]))
    return [
        f"Megatron Core {megatron.version} from {megatron.path}",
        "hotpath is switched on there, so any script runs patched."
        if megatron.switched_on
        else "Your own script runs patched under -m megatron.hotpath.run, or after: "
        f"hotpath vendor --apply {root}",
    ]


def _gpu_line(machine: Machine) -> str:
    gpus = machine.gpus.details
    cards = Counter(
        f"{card['name']} ({card['memory_bytes'] / 2**30:.0f} GiB)"
        for card in gpus.get("devices", [])
    )
    listed = ", ".join(f"{count} x {card}" for card, count in cards.items()) or "none"
    return f"GPUs: {listed}" + (f"; torch has CUDA {gpus['cuda']}" if gpus.get("cuda") else "")


def _verdict(found: list[Problem]) -> str:
    fatal = sum(problem.fatal for problem in found)
    return f"Problems: {fatal} fatal, {len(found) - fatal} other" if found else "No problem found."


def _next(found: list[Problem], data_path: list[str]) -> str:
    if any(problem.fatal for problem in found):
        return shlex.join(["hotpath", "doctor", *["--data-path"] * bool(data_path), *data_path])
    if any(Path(f"{word}.idx").exists() for word in data_path):  # a folder would not do
        sizes = "--seq-length 8192 --micro-batch-size 1 --compute-ms 100 --steps 300"
        return f"hotpath storage --data-path {shlex.join(data_path)} {sizes}"
    return "hotpath patches"
