"""One patched attribute: its original, and the swaps stacked on it."""

import inspect
import itertools
import operator
import sys
from types import ModuleType
from typing import Any

from megatron.hotpath.engine.patch import Swap, resolve
from megatron.hotpath.engine.usage import Usage

_INHERITED = object()
# These import nothing from Megatron. Searching their thousands of modules would cost a second.
_BELOW_MEGATRON = sys.stdlib_module_names | {"numpy", "sympy", "torch", "transformers", "triton"}


class Slot:
    def __init__(self, module: ModuleType, swap: Swap) -> None:
        path, _, self._name = swap.qualname.rpartition(".")
        self._module = module
        self._owner = resolve(module, path)
        self._held = vars(self._owner).get(self._name, _INHERITED)
        self.aliases = swap.aliases and self._owner is module
        # Swaps get the function inside a class or static method, and their result goes in another.
        found = inspect.getattr_static(self._owner, self._name, None)
        self._kind = type(found) if isinstance(found, classmethod | staticmethod) else None
        self.original = self.value = self._current()
        self.swaps: list[Swap] = []

    def _current(self) -> Any:
        if self._kind is None:
            return getattr(self._owner, self._name)
        found = inspect.getattr_static(self._owner, self._name)
        return getattr(found, "__func__", found)

    def stack(self, swaps: list[Swap], usage: Usage) -> None:
        """Build on the original, innermost first. Nothing changes if a `replace` raises."""
        value = self.original
        for swap in swaps:
            inner, value = value, swap.replace(value, self._module)
            if value is not inner:
                usage.watch(swap, value)
        self.swaps = swaps
        stale, self.value = self.value, value
        # If someone has since wrapped ours, theirs stays.
        if self._current() is stale:
            ours = self._kind(value) if self._kind else value
            setattr(self._owner, self._name, ours if swaps else self._held)
            if vars(self._owner)[self._name] is _INHERITED:
                delattr(self._owner, self._name)
        if self.aliases and value is not stale:
            # A replacement that a patch defines at module level keeps its name there.
            spare = None if stale is self.original else _home(stale)
            skip = _BELOW_MEGATRON if self._module.__name__.startswith("megatron.") else frozenset()
            _sweep(stale, value, spare, skip)

    def rebase(self, original: Any, usage: Usage) -> None:
        """This slot's name was imported from another slot, whose value has changed."""
        self.original = self._held = original
        self.stack(self.swaps, usage)


def _home(value: Any) -> str | None:
    return value.__globals__["__name__"] if hasattr(value, "__globals__") else value.__module__


def _sweep(stale: Any, value: Any, spare: str | None, skip: frozenset[str]) -> None:
    for module_name in [name for name in list(sys.modules) if name.partition(".")[0] not in skip]:
        module = sys.modules.get(module_name)
        # Lazy modules import on any attribute access, so go around their hooks.
        if issubclass(type(module), ModuleType) and module_name != spare:
            names = object.__getattribute__(module, "__dict__")
            if any(map(operator.is_, list(names.values()), itertools.repeat(stale))):  # seldom
                names.update({name: value for name, held in list(names.items()) if held is stale})
