"""Finds the functions that swaps stand in for, and compares them with the released ones."""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Iterable
from typing import Any

from megatron.hotpath.engine import fingerprints
from megatron.hotpath.engine.patch import resolve


def _place(target: str) -> tuple[Any, str]:
    """Return the module or class that holds the target (None if absent), and its name there."""
    module, _, qualname = target.partition(":")
    path, _, name = qualname.rpartition(".")
    with contextlib.suppress(KeyError, AttributeError):
        return resolve(sys.modules[module], path), name
    return None, name


def import_modules(targets: Iterable[str]) -> None:
    for module in dict.fromkeys(target.partition(":")[0] for target in targets):
        with contextlib.suppress(Exception):  # the job cannot be using a module that fails here
            importlib.import_module(module)


def differing(targets: Iterable[str]) -> list[str]:
    """Return the targets that differ from every release.

    An absent target does not count: if a fork removed it, then its caller differs.
    """
    found = {target: getattr(*_place(target), None) for target in targets}
    return [
        target
        for target, value in found.items()
        if value is not None and not fingerprints.is_released(target, value)
    ]


def edited_in_place(targets: Iterable[str]) -> list[str]:
    """Return the targets whose source was edited. A script's wrapper around one does not count."""
    found = {target: inspect.unwrap(getattr(*_place(target), print)) for target in targets}
    return [
        target
        for target, function in found.items()
        if fingerprints.home(function).startswith("megatron.")
        and not fingerprints.is_released_code(function.__code__)
    ]


class Snapshot:
    """Remembers what some names are bound to. `is_stale` is cheap enough for every microbatch."""

    def __init__(self, targets: Iterable[str]) -> None:
        self._held = [(*place, getattr(*place, None)) for place in map(_place, targets)]

    def is_stale(self) -> bool:
        return any(getattr(owner, name, None) is not value for owner, name, value in self._held)
