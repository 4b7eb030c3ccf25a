"""Our files whose frames only pass a call on, and are left out of the stacks that users read."""

from pathlib import Path

passing_on: list[str] = []  # beginnings of paths


def leave_out(module_file: str) -> None:
    """Give it `__file__`. A package's stands for its whole folder."""
    path = Path(module_file)
    passing_on.append(f"{path.parent}/" if path.stem == "__init__" else module_file)
