"""The types that declare a patch, and the states that it can end up in."""

import dataclasses
import enum
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from megatron.hotpath.engine.hooks import Hook

ITSELF = ""  # in `Swap.stands_for`, the swap's own target


class NotNeeded(Exception):
    """Raised by `Swap.replace` when this Megatron does not have the fault."""


class CannotApply(Exception):
    """Raised by `Swap.replace` when this Megatron lacks something that the patch relies on."""


@dataclass(frozen=True, eq=False)
class Swap:
    """A change to one function, method or class. Give either `replace` or `hook`."""

    target: str  # module:qualname
    # Takes the original and returns its replacement. If it has a parameter named `module`, that
    # gets the target's module. The engine applies `functools.wraps`. It calls this again whenever
    # another swap on the target comes or goes, so this must have no side effects.
    replace: Callable[..., Any] | None = None
    _: dataclasses.KW_ONLY
    # Runs around each call: see hooks.py. A function that several patches change takes only hooks.
    hook: Hook | None = None
    innermost: bool = False  # the hook runs inside all others, whatever the catalog's order
    frame_slots: int = 0  # the least size of the frame of the hooks' wrapper, in 8-byte slots
    needs: tuple[str, ...] = ()  # other qualnames that the target's module must have
    parameters: tuple[str, ...] = ()  # parameters that the original must have
    optional: bool = False  # some Megatrons have no such target, and need no change there
    # What the swap adds to its patch. If this is set and the swap cannot apply, the patch stays in
    # and reports that it runs without this.
    provides: str = ""
    loop: str | None = None  # a training loop's module, if the swap matters only under that loop
    late: bool = False  # it applies only once its loop trains
    if_imported: bool = False  # it applies only if the job itself imports the target's module
    unavailable: str = ""  # why the swap cannot apply, where that is known in advance
    aliases: bool = True  # also replace the copies made by `from module import name`
    # The functions or classes whose code the swap may skip, callees included. Each is a qualname in
    # the target's module, or module:qualname. If one differs from every supported release, the
    # patch steps aside. A swap that always runs the original lists none.
    stands_for: tuple[str, ...] = ()
    # The functions that count as Megatron's own code while they are unedited: see step/frames.py.
    trusts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if (self.replace is None) == (self.hook is None):
            raise TypeError(f"the swap on {self.target} needs either `replace` or `hook`")

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def qualname(self) -> str:
        return self.target.partition(":")[2]

    @property
    def stood_for(self) -> list[str]:
        """The entries of `stands_for`, each as module:qualname."""
        names = (name or self.qualname for name in self.stands_for)
        return [name if ":" in name else f"{self.module}:{name}" for name in names]

    def check(self, module: ModuleType) -> None:
        """Raise unless the module has what the swap needs. A fork's version would not tell us."""
        if self.unavailable:
            raise CannotApply(self.unavailable)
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
    """A named set of swaps. If one of them cannot apply, the engine takes them all out."""

    name: str
    reason: str
    swaps: Sequence[Swap]
    requires: tuple[str, ...] = ()  # patches, earlier in the catalog, that it builds on
    asked_by: tuple[str, ...] = ()  # with one of these flags, the run stops rather than skip it
    essential: bool = False  # Megatron does not start without it, so it cannot be disabled
    opt_in: bool = False  # off unless named in --hotpath-enable
    recommended: bool = False  # an opt-in that `--hotpath-enable recommended` turns on
    after: str | None = None  # a module that must be imported first, beside the targets' own
    needs_loop: bool = False  # it needs a known loop, or else a swap for the loop that runs
    if_late: str = ""  # what it misses when its target was imported before `install()`
    # It may step aside only until training starts, when all ranks do so together. Set this if its
    # collectives differ from stock's, or if stock could not take over halfway.
    fixed_once_training: bool = False
    on_install: Callable[[], None] | None = None  # runs before any swap applies
    on_uninstall: Callable[[], None] | None = None

    def extended_by(self, swaps: Sequence[Swap]) -> "Patch":
        """Return this patch with more swaps, whose hooks run inside its own."""
        return dataclasses.replace(self, swaps=(*swaps, *self.swaps))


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
