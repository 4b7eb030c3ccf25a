"""Lets a module declare what its frames mean in a stack, so that no code lists our file paths."""

import enum
from pathlib import Path

from megatron.hotpath.engine import hooks


class Role(enum.Enum):
    HIDDEN = enum.auto()  # it only passes calls on, so it is left out of the stacks that users read
    WAITS = enum.auto()  # a thread that is stopped in it waits for other ranks or for the GPU
    HOST_ONLY = enum.auto()  # on a CPU it reads tensors that it would not read on a GPU


_prefixes: dict[Role, tuple[str, ...]] = dict.fromkeys(Role, ())


def declare(module_file: str, role: Role) -> None:
    """Give a module a role. Pass `__file__`; that of a package covers its whole folder."""
    path = Path(module_file)
    _prefixes[role] += (f"{path.parent}/" if path.stem == "__init__" else module_file,)


def has_role(place: str, role: Role) -> bool:
    """Return whether a file, or a frame's text that begins with its file, has that role."""
    return place.startswith(_prefixes[role])


declare(hooks.__file__, Role.HIDDEN)
