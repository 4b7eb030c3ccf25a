"""The `timers` patch: timers that do not wait for the GPU, and that get printed.

Upstream's timers synchronise the device at every start and stop, often after a barrier. A user's
own timer is a dummy below level 2, and `training_log` never prints it. Logging hangs if the ranks
name different timers, and resets the timers for every other reader.

Megatron's `Timers` keeps its formats and its list, but hands out our timers. After the loop's own
log line, we print the timers and regions that it leaves out.
"""

import contextlib
import inspect
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling as is_compiling

from megatron.hotpath.base import console, settings
from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Call, CannotApply, Patch, Swap
from megatron.hotpath.job.loops import Loop, for_each_loop
from megatron.hotpath.job.monitors.timers import registry, table, timer
from megatron.hotpath.job.step import frames

_TIMERS = "megatron.core.timers:Timers"
_STATE = {"_timers", "_log_levels", "_log_level", "_max_log_level", "_dummy_timer"}

_tables: weakref.WeakKeyDictionary[Any, table.TimerTable] = weakref.WeakKeyDictionary()


def _handing_out_ours(original: Function, module: ModuleType) -> Function:
    if missing := _STATE - vars(module.Timers(0, "max")).keys():
        raise CannotApply(f"Timers has no {min(missing)}")

    def __call__(self: Any, name: str, log_level: int | None = None) -> Any:
        if is_compiling():  # reading a clock would break the graph, which upstream's dummy does not
            return self._dummy_timer
        found = self._timers.get(name)
        if found is not None and (log_level is None or log_level == self._log_levels[name]):
            return found
        return registry.lookup(self, name, log_level)

    return __call__


def _with_agreed_names(original: Function) -> Function:
    """Make `Timers.log` and `Timers.write` work on ranks whose timers have different names."""
    signature = inspect.signature(original)

    def across_ranks(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(self, *args, **kwargs)
        names = call.arguments.get("names")
        if not timer.reader.training_log:
            registry.adopt_regions(self)
        with frames.explaining_waits(timer.WHY_IT_WAITS):
            # At level 0, Megatron's own list is empty on every rank.
            if names or not timer.reader.training_log:
                names = table.names_on_any_rank(self._timers if names is None else names)
            call.arguments.update(names=names, barrier=False)
            with timer.reading_as(method=original.__name__):
                return original(*call.args, **call.kwargs)

    return across_ranks


def _to_print(timers: Any) -> list[timer.Timer]:
    return list(registry.to_print(timers, settings.current.timers_interval is not None))


def _print(loop: Loop, rows: table.TimerTable, step: int) -> None:
    timers, world_size = loop.timers(), torch.distributed.get_world_size()
    last_rank = torch.distributed.get_rank() == world_size - 1  # it has the log and the writers
    first = step - rows.steps + 1
    chosen = _to_print(timers)
    with frames.explaining_waits(timer.WHY_IT_WAITS):
        if not (found := rows.collect(chosen, wanted=last_rank)):
            return
    text = table.lines(found, first, step, loop.setting("logger", "timing_log_option"), world_size)
    print("\n".join(f"{console.PREFIX} {line}" for line in text), flush=True)

    megatrons = {t.name for t in chosen if t.read and timers._log_levels.get(t.name) is not None}
    scalars = dict(pair for row in found if row.name not in megatrons for pair in row.scalars())
    if writer := loop.tensorboard():
        for tag, seconds in scalars.items():
            writer.add_scalar(tag, seconds, step)
    if scalars and (wandb := loop.wandb()):
        wandb.log(scalars, step)


@contextlib.contextmanager
def _printing_after_the_log(loop: Loop, call: Call) -> Iterator[None]:
    if not loop.is_set_up:
        with timer.reading_as(training_log=True):
            yield
        return
    timers, step = loop.timers(), loop.logged_step(call)
    rows = _tables.get(timers) or _tables.setdefault(timers, table.TimerTable())
    rows.steps += 1
    due = step % (settings.current.timers_interval or loop.setting("logger", "log_interval")) == 0
    has_news = due and rows.has_news_on_any_rank(_to_print(timers))  # the log's read answers this
    with timer.reading_as(training_log=True):
        yield
    with frames.explaining_waits(timer.WHY_IT_WAITS):
        has_news = bool(has_news)
    if has_news:
        _print(loop, rows, step)
    elif due:
        rows.steps = 0


def _loop_swaps(loop: Loop) -> tuple[Swap, ...]:
    return (
        loop.hook("log", _printing_after_the_log, parameters=loop.log_parameters),
        loop.while_training(contextlib.nullcontext),  # so that the loop keeps its state, and timers
    )


PATCH = Patch(
    name="timers",
    reason="Every timer start and stop waits for the GPU, and a user's own timer never prints.",
    swaps=(
        Swap(
            f"{_TIMERS}.__call__",
            _handing_out_ours,
            parameters=("name", "log_level"),
            stands_for=("Timers", "Timer", "TimerBase", "DummyTimer"),
        ),
        *(
            Swap(f"{_TIMERS}.{method}", _with_agreed_names, parameters=("names", "barrier"))
            for method in ("get_all_timers_string", "write")
        ),
        *for_each_loop(_loop_swaps),
    ),
    asked_by=("--timers-interval",),
    fixed_once_training=True,
)
