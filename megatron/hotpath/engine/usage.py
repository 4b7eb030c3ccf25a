"""Records whether each replacement was ever called, at no cost after its first call.

A counting wrapper would cost more than some patched functions do. `sys.monitoring` reports a
code object's first start and then removes itself.
"""

import sys
from types import CodeType, FunctionType
from typing import Any

from megatron.hotpath.engine.patch import Swap

_UNASSIGNED_TOOL_IDS = (4, 3)  # the others belong to debuggers, coverage and profilers


class Usage:
    def __init__(self) -> None:
        self._watched: dict[int, tuple[CodeType, Swap]] = {}
        self.called: dict[Swap, bool] = {}  # a swap has no entry if we cannot tell
        free = (tool for tool in _UNASSIGNED_TOOL_IDS if sys.monitoring.get_tool(tool) is None)
        self._tool = next(free, None)
        if self._tool is not None:
            sys.monitoring.use_tool_id(self._tool, "hotpath")
            sys.monitoring.register_callback(self._tool, sys.monitoring.events.PY_START, self._seen)

    def watch(self, swap: Swap, replacement: Any) -> None:
        if isinstance(replacement, type):
            replacement = vars(replacement).get("__init__")
        if self._tool is None or not isinstance(replacement, FunctionType):
            return
        # Wrappers from one factory share their code; a copy tells them apart.
        code = replacement.__code__ = replacement.__code__.replace()
        self._watched[id(code)] = (code, swap)
        self.called.setdefault(swap, False)
        sys.monitoring.set_local_events(self._tool, code, sys.monitoring.events.PY_START)

    def _seen(self, code: CodeType, offset: int) -> object:
        if id(code) in self._watched:
            self.called[self._watched[id(code)][1]] = True
        return sys.monitoring.DISABLE

    def close(self) -> None:
        if self._tool is not None:
            for code, _ in self._watched.values():
                sys.monitoring.set_local_events(self._tool, code, 0)
            sys.monitoring.register_callback(self._tool, sys.monitoring.events.PY_START, None)
            sys.monitoring.free_tool_id(self._tool)
            self._tool = None
