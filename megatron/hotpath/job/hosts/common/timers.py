"""Prints the users' timers and regions after the loop's own log line."""

import functools
import weakref
from types import ModuleType
from typing import Any

import torch

from megatron.hotpath.base import console, settings
from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.hosts.common import loop
from megatron.hotpath.job.hosts.host import Host
from megatron.hotpath.job.recording.timers import registry, table, timer

_tables: weakref.WeakKeyDictionary[Any, table.TimerTable] = weakref.WeakKeyDictionary()


def _print(host: Host, rows: table.TimerTable, step: int) -> None:
    timers, world_size = host.timers(), torch.distributed.get_world_size()
    last_rank = torch.distributed.get_rank() == world_size - 1  # it has the log and the writers
    first = step - rows.steps + 1
    chosen = list(registry.to_print(timers, settings.current.timers_interval is not None))
    if not (found := rows.collect(chosen, wanted=last_rank)):
        return
    text = table.lines(found, first, step, host.setting("logger", "timing_log_option"), world_size)
    print("\n".join(f"{console.PREFIX} {line}" for line in text), flush=True)

    megatrons = {t.name for t in chosen if t.read and timers._log_levels.get(t.name) is not None}
    scalars = dict(pair for row in found if row.name not in megatrons for pair in row.scalars())
    if writer := host.tensorboard():
        for tag, seconds in scalars.items():
            writer.add_scalar(tag, seconds, step)
    if scalars and (wandb := host.wandb()):
        wandb.log(scalars, step)


def swaps(host: Host) -> tuple[Swap, ...]:
    def replace(original: Function, module: ModuleType) -> Function:
        pick_step = host.logged_step(original)

        @functools.wraps(original)
        def training_log(*args: Any, **kwargs: Any) -> Any:
            with timer.reading_as(training_log=True):
                result = original(*args, **kwargs)
            if host.ready:
                timers, step = host.timers(), pick_step(args, kwargs)
                rows = _tables.get(timers) or _tables.setdefault(timers, table.TimerTable())
                rows.steps += 1
                interval = settings.current.timers_interval
                if step % (interval or host.setting("logger", "log_interval")) == 0:
                    _print(host, rows, step)
            return result

        return training_log

    return loop.around_training(host), Swap(host.functions.log, replace)
