"""What a patch is made of, and what can become of it."""

import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any


class NotNeeded(Exception):
    """Raised by `Swap.replace` when this Megatron does not have the fault."""


class CannotApply(Exception):
    """Raised by `Swap.replace` when this Megatron lacks something that the patch relies on."""


@dataclass(frozen=True, eq=False)
class Swap:
    """One function, method or class to replace."""

    target: str  # module:qualname
    # From the original and its module to the replacement. It may be called again, when another
    # patch on the same target comes or goes, so it must have no side effects.
    replace: Callable[[Any, ModuleType], Any]
    needs: tuple[str, ...] = ()  # other qualnames that the module must have
    parameters: tuple[str, ...] = ()  # parameters that the original must have
    optional: bool = False  # some Megatrons have no such target, and that is fine
    # If this is set, the patch stays when the swap cannot apply, and says that this is lost.
    provides: str = ""
    loop: str | None = None  # a training loop's module, if the swap matters only under that loop
    aliases: bool = True  # also replace the copies made by `from module import name`

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def qualname(self) -> str:
        return self.target.partition(":")[2]

    def check(self, module: ModuleType) -> None:
        """Judge by what the code offers: forks and checkouts make version numbers unreliable."""
        for qualname in (self.qualname, *self.needs):
            try:
                resolve(module, qualname)
            except AttributeError:
                absent = NotNeeded if self.optional and qualname == self.qualname else CannotApply
                raise absent(f"{self.module} has no {qualname}") from None
        if self.parameters:
            offered = inspect.signature(resolve(module, self.qualname)).parameters
            if missing := [name for name in self.parameters if name not in offered]:
                raise CannotApply(f"{self.qualname} takes no {', '.join(missing)}")


@dataclass(frozen=True, eq=False)
class Patch:
    """Swaps that stand or fall together: if one cannot apply, none stays."""

    name: str
    reason: str
    swaps: tuple[Swap, ...]
    requires: tuple[str, ...] = ()  # patches, earlier in the list, that it builds on
    asked_by: tuple[str, ...] = ()  # with one of these flags, the run stops rather than skip it
    essential: bool = False  # Megatron does not start without it, so it cannot be disabled
    opt_in: bool = False  # off unless named in --hotpath-enable
    recommended: bool = False  # an opt-in that `--hotpath-enable recommended` turns on
    after: str | None = None  # a module to wait for, beside the targets' own
    needs_loop: bool = False  # it does nothing unless a training loop that we know is running
    if_late: str = ""  # what it cannot reach when its target was imported before it came


class State(enum.StrEnum):
    APPLIED = "applied"
    NOT_NEEDED = "not needed"
    SKIPPED = "skipped"
    DISABLED = "disabled"


@dataclass(frozen=True)
class Status:
    patch: Patch
    state: State
    detail: str = ""
    called: bool | None = None  # None where it cannot be known


def resolve(module: ModuleType, qualname: str) -> Any:
    value: Any = module
    for name in filter(None, qualname.split(".")):
        value = getattr(value, name)
    return value
