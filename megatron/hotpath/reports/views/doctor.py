"""Arrange the result of `hotpath doctor` as a document."""

import platform
import shlex
import sys
from collections import Counter
from pathlib import Path

from megatron.hotpath import __version__
from megatron.hotpath.doctor.checkup import Checkup
from megatron.hotpath.doctor.machine import Machine
from megatron.hotpath.reports import Document, Table


def describe(checkup: Checkup) -> Document:
    machine, costs = checkup.machine, checkup.costs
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
            ""
            if checkup.data_path
            else "Add --data-path PREFIX to time the data's filesystem too.",
        ),
        Table(
            "Problems",
            ("level", "problem", "fix"),
            [("fatal" if p.fatal else "warning", p.what, p.fix) for p in checkup.problems],
        ),
    ]
    return Document(
        title=f"megatron-hotpath {__version__}, Python {platform.python_version()}",
        summary="\n".join([*_megatron_lines(machine), _gpu_line(machine), _problems_line(checkup)]),
        tables=[table for table in tables if table.rows],
        next_command=_next_command(checkup),
        data={
            "hotpath": __version__,
            "python": {"version": platform.python_version(), "path": sys.executable},
            "megatron": machine.megatron,
            "libraries": machine.libraries,
            "cuda": machine.gpus.details.get("cuda"),
            "gpus": machine.gpus.details.get("devices", []),
            "patches": machine.patches,
            "filesystems": costs,
            "problems": checkup.problems,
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


def _problems_line(checkup: Checkup) -> str:
    if not checkup.problems:
        return "No problem found."
    fatal = len(checkup.fatal_problems)
    return f"Problems: {fatal} fatal, {len(checkup.problems) - fatal} other"


def _next_command(checkup: Checkup) -> str:
    data_flag = f" --data-path {shlex.join(checkup.data_path)}" if checkup.data_path else ""
    if checkup.fatal_problems:
        return f"hotpath doctor{data_flag}"
    if checkup.has_dataset:
        sizes = "--seq-length 8192 --micro-batch-size 1 --compute-ms 100 --steps 300"
        return f"hotpath storage{data_flag} {sizes}"
    return "hotpath patches"
