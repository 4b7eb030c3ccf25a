"""Megatron's `Timers.log` and `Timers.write`, on ranks whose timers have different names."""

import functools
import inspect
from types import ModuleType
from typing import Any

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.job.recording.timers import ranks, registry, timer


def with_agreed_names(original: Function, module: ModuleType) -> Function:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def across_ranks(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(self, *args, **kwargs)
        names = call.arguments.get("names")
        if not timer.reader.training_log:
            registry.adopt_regions(self)
        # At level 0, Megatron's own list is empty on every rank.
        if names or not timer.reader.training_log:
            names = ranks.agree(self._timers if names is None else names)
        call.arguments.update(names=names, barrier=False)
        with timer.reading_as(method=original.__name__):
            return original(*call.args, **call.kwargs)

    return across_ranks
