"""Timers that stall nothing, and that print.

Upstream's synchronise the device at every start and stop, often after a barrier. A user's own is a
dummy below level 2, and is not in the list that `training_log` prints at any level. Logging hangs
if ranks name different timers, and resets them for everyone.

Megatron's `Timers` keeps its formats and its list, and hands out our timers. We print the rest.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling as is_compiling

from megatron.hotpath.base import console, settings
from megatron.hotpath.engine import CannotApply, Patch, Swap
from megatron.hotpath.job.recording.timers import ranks, registry, table, timer

type Function = Callable[..., Any]

_TIMERS = "megatron.core.timers:Timers"
_STATE = {"_timers", "_log_levels", "_log_level", "_max_log_level", "_dummy_timer"}

_tables: weakref.WeakKeyDictionary[Any, table.TimerTable] = weakref.WeakKeyDictionary()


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


def _with_agreed_names(original: Function, module: ModuleType) -> Function:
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


def _print(module: ModuleType, rows: table.TimerTable, iteration: int) -> None:
    args, timers = module.get_args(), module.get_timers()
    world_size = torch.distributed.get_world_size()
    last_rank = torch.distributed.get_rank() == world_size - 1  # it has the log and the writers
    first = iteration - rows.steps + 1
    chosen = list(registry.to_print(timers, settings.current.timers_interval is not None))
    if not (found := rows.collect(chosen, wanted=last_rank)):
        return
    text = table.lines(found, first, iteration, args.timing_log_option, world_size)
    print("\n".join(f"{console.PREFIX} {line}" for line in text), flush=True)

    megatrons = {t.name for t in chosen if t.read and timers._log_levels.get(t.name) is not None}
    scalars = dict(pair for row in found if row.name not in megatrons for pair in row.scalars())
    if writer := module.get_tensorboard_writer():
        for tag, seconds in scalars.items():
            writer.add_scalar(tag, seconds, iteration)
    if scalars and (wandb := module.get_wandb_writer()):
        wandb.log(scalars, iteration)


def _training_log(original: Function, module: ModuleType) -> Function:
    position = list(inspect.signature(original).parameters).index("iteration")

    @functools.wraps(original)
    def training_log(*args: Any, **kwargs: Any) -> Any:
        with timer.reading_as(training_log=True):
            result = original(*args, **kwargs)
        timers = module.get_timers()
        rows = _tables.get(timers) or _tables.setdefault(timers, table.TimerTable())
        rows.steps += 1
        iteration = args[position] if position < len(args) else kwargs["iteration"]
        if iteration % (settings.current.timers_interval or module.get_args().log_interval) == 0:
            _print(module, rows, iteration)
        return result

    return training_log


PATCH = Patch(
    name="timers",
    reason="Every timer start and stop waits for the GPU, and a user's own timer never prints.",
    swaps=(
        Swap(f"{_TIMERS}.__call__", _call, parameters=("name", "log_level")),
        *(
            Swap(f"{_TIMERS}.{method}", _with_agreed_names, parameters=("names", "barrier"))
            for method in ("get_all_timers_string", "write")
        ),
        Swap(
            "megatron.training.training:training_log",
            _training_log,
            needs=("get_args", "get_timers", "get_tensorboard_writer", "get_wandb_writer"),
            parameters=("iteration",),
        ),
    ),
    asked_by=("--timers-interval",),
)
