"""Run all the checks of `hotpath doctor`, and hold what it concludes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron.hotpath.doctor import filesystems, problems
from megatron.hotpath.doctor.filesystems import MetadataCost
from megatron.hotpath.doctor.machine import Machine, examine
from megatron.hotpath.doctor.problems import Problem


@dataclass(frozen=True)
class Checkup:
    machine: Machine
    costs: Sequence[MetadataCost]
    problems: Sequence[Problem]  # the fatal ones first
    data_path: Sequence[str]
    has_dataset: bool  # `data_path` names a dataset for `hotpath storage`, and not only folders

    @property
    def fatal_problems(self) -> list[Problem]:
        """The problems that would make a job fail."""
        return [problem for problem in self.problems if problem.fatal]


def check_machine(data_path: Sequence[str]) -> Checkup:
    """Examine this machine, and the filesystems that hold Megatron, torch and `data_path`."""
    data = filesystems.data_files(data_path)
    machine = examine()
    code = {"Megatron": machine.megatron.path, "torch": machine.libraries["torch"].path}
    places = [(name, Path(path, "__init__.py")) for name, path in code.items() if path]
    places += [("data", path) for path in data]
    costs = [filesystems.measure(holds, path) for holds, path in places]
    has_dataset = any(Path(f"{word}.idx").exists() for word in data_path)
    return Checkup(machine, costs, problems.find(machine, costs), data_path, has_dataset)
