"""One patched attribute: its original, and the swaps stacked on it."""

import functools
import inspect
import itertools
import operator
import sys
from types import FunctionType, ModuleType
from typing import Any

from megatron.hotpath.engine.fingerprints import home
from megatron.hotpath.engine.hooks import Hooks
from megatron.hotpath.engine.patch import Swap, resolve
from megatron.hotpath.engine.usage import Usage

_INHERITED = object()
# These import nothing from Megatron. Searching their thousands of modules would cost a second.
_BELOW_MEGATRON = sys.stdlib_module_names | {"numpy", "sympy", "torch", "transformers", "triton"}


class Slot:
    def __init__(self, module: ModuleType, swap: Swap, usage: Usage) -> None:
        path, _, self._name = swap.qualname.rpartition(".")
        self._module, self._usage = module, usage
        self._hooks = Hooks(module, usage.called)
        self._owner = resolve(module, path)
        self._held = vars(self._owner).get(self._name, _INHERITED)
        self.aliases = swap.aliases and self._owner is module
        # For a class or static method, swaps get the plain function, and we rewrap the result.
        found = inspect.getattr_static(self._owner, self._name, None)
        self._kind = type(found) if isinstance(found, classmethod | staticmethod) else None
        self.original = self.value = self._current()
        self.swaps: list[Swap] = []
        self._made: list[tuple[Swap, Any, Any]] = []  # every replacement, with what it wraps

    def _current(self) -> Any:
        if self._kind is None:
            return getattr(self._owner, self._name)
        found = inspect.getattr_static(self._owner, self._name)
        return getattr(found, "__func__", found)

    def stack(self, swaps: list[Swap]) -> None:
        """Apply these swaps to the original: the replacements, innermost first, then the hooks.

        Nothing changes if a `replace` raises.
        """
        value = self.original
        for swap in swaps:
            value = self._replacement(swap, value)
        value = self._hooks.apply(swaps, value)
        self.swaps = swaps
        stale, self.value = self.value, value
        # If a script has since wrapped our function, the script's wrapper stays.
        if self._current() is stale:
            ours = self._kind(value) if self._kind else value
            setattr(self._owner, self._name, ours if swaps else self._held)
            if vars(self._owner)[self._name] is _INHERITED:
                delattr(self._owner, self._name)
        if self.aliases and value is not stale:
            # A replacement that a patch defines at module level keeps its name there.
            spare = None if stale is self.original else home(stale) or stale.__module__
            skip = _BELOW_MEGATRON if self._module.__name__.startswith("megatron.") else frozenset()
            _replace_aliases(stale, value, spare, skip)

    def _replacement(self, swap: Swap, inner: Any) -> Any:
        if swap.replace is None:
            return inner
        wants_module = "module" in inspect.signature(swap.replace).parameters
        value = swap.replace(inner, module=self._module) if wants_module else swap.replace(inner)
        if value is not inner:
            self._usage.watch(swap, value)
            self._made.append((swap, value, inner))
            if _is_a_closure(value) and not hasattr(value, "__wrapped__"):
                functools.update_wrapper(value, inner)
            elif swap.stands_for:  # so that the original's fingerprint can be taken again
                vars(value).setdefault("__wrapped__", inner)
        return value

    def retire(self, swaps: set[Swap]) -> None:
        """Turn these swaps' replacements into pass-throughs, since a script may still hold one."""
        for swap, replacement, inner in self._made:
            if swap in swaps and _is_a_closure(replacement):
                _pass_calls_on(replacement, inner)

    def rebase(self, original: Any) -> None:
        """Take a new original: the slot's name is an import of another slot, which has changed."""
        self.original = self._held = original
        self.stack(self.swaps)


def _is_a_closure(value: Any) -> bool:
    return isinstance(value, FunctionType) and "<locals>" in value.__code__.co_qualname


def _pass_calls_on(function: FunctionType, inner: Any) -> None:
    """Make `function` only call `inner`. Testing a flag instead would slow every applied patch."""
    # Python takes new code for a closure only if that has as many free variables.
    free = "".join(f"_{index}, " for index in range(len(function.__code__.co_freevars)))
    source = f"lambda {free}: lambda *a, _inner, **k: _inner(*a, **k) if True else ({free})"
    make = eval(compile(source, __file__, "eval"))
    code = make(*function.__code__.co_freevars).__code__
    # Keep the name: pybind11 uses it to recognise a call from a method's own override.
    function.__code__ = code.replace(co_name=function.__code__.co_name)
    function.__defaults__, function.__kwdefaults__ = None, {"_inner": inner}


def _replace_aliases(stale: Any, value: Any, spare: str | None, skip: frozenset[str]) -> None:
    """Rebind every module-level name that holds `stale`, except in the module `spare`."""
    for module_name in [name for name in list(sys.modules) if name.partition(".")[0] not in skip]:
        module = sys.modules.get(module_name)
        # Lazy modules import on any attribute access, so go around their hooks.
        if issubclass(type(module), ModuleType) and module_name != spare:
            names = object.__getattribute__(module, "__dict__")
            if any(map(operator.is_, list(names.values()), itertools.repeat(stale))):  # seldom
                names.update({name: value for name, held in list(names.items()) if held is stale})
