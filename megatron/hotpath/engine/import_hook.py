"""Calls back when a watched module has just run, before its importer takes names from it."""

import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from megatron.hotpath.base import console, cores


class ImportHook:
    def __init__(self, watched: Collection[str], callback: Callable[[str], None]) -> None:
        self._watched = watched
        self._callback = callback
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._watched or name in self._searching:
            return None
        self._searching.add(name)  # another hook like this one would ask us in turn
        try:
            for finder in sys.meta_path:
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    if spec.loader is not None:
                        spec.loader = _Loader(spec.loader, self._callback)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._searching.discard(name)


class _Loader:
    def __init__(self, loader: Any, callback: Callable[[str], None]) -> None:
        self._loader = loader
        self._callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        try:
            self._loader.exec_module(module)
        except AttributeError as error:
            if known := cores.explain(error):
                console.stop(known)
            raise
        self._callback(module.__name__)
