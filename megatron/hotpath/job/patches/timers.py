"""Timers that stall nothing, and that print.

Upstream's synchronise the device at every start and stop, often after a barrier. A user's own is a
dummy below level 2, and is not in the list that `training_log` prints at any level. Logging hangs
if ranks name different timers, and resets them for everyone.

Megatron's `Timers` keeps its formats and its list, and hands out our timers. We print the rest.
"""

from types import ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling as is_compiling

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import CannotApply, Patch, Swap
from megatron.hotpath.job.recording.timers import registry
from megatron.hotpath.job.recording.timers.logging import with_agreed_names

_TIMERS = "megatron.core.timers:Timers"
_STATE = {"_timers", "_log_levels", "_log_level", "_max_log_level", "_dummy_timer"}


def _call(original: Function, module: ModuleType) -> Function:
    if missing := _STATE - vars(module.Timers(0, "max")).keys():
        raise CannotApply(f"Timers has no {min(missing)}")

    def __call__(self: Any, name: str, log_level: int | None = None) -> Any:
        if is_compiling():  # a clock would break the graph, which upstream's dummy does not
            return self._dummy_timer
        found = self._timers.get(name)
        if found is not None and (log_level is None or log_level == self._log_levels[name]):
            return found
        return registry.lookup(self, name, log_level)

    return __call__


PATCH = Patch(
    name="timers",
    reason="Every timer start and stop waits for the GPU, and a user's own timer never prints.",
    swaps=(
        Swap(f"{_TIMERS}.__call__", _call, parameters=("name", "log_level")),
        *(
            Swap(f"{_TIMERS}.{method}", with_agreed_names, parameters=("names", "barrier"))
            for method in ("get_all_timers_string", "write")
        ),
    ),
    asked_by=("--timers-interval",),
)
