"""Installs hotpath when this process first imports Megatron Core. Ray's workers import this.

Most of a job's workers never use Megatron, and installing at once would load torch into each.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec

from megatron import hotpath

_CORE = "megatron.core"


class _BeforeCore:
    def find_spec(self, name: str, *_where: object) -> ModuleSpec | None:
        if name != _CORE:
            return None
        sys.meta_path.remove(self)
        hotpath.install()
        return importlib.util.find_spec(name)  # search again, now with the engine's import hook


if _CORE in sys.modules:
    hotpath.install()
else:
    sys.meta_path.insert(0, _BeforeCore())
