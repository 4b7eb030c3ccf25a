"""No wait between the optimizer and the next step.

After the update, upstream reduces three numbers over the model-parallel group (whether the update
happened, the gradient norm, the learning rate). Each is copied to the device and read back, even
when the group is one rank.

One rank needs no collective. Several get upstream's collectives, and the answers are read at the
next gate. Results keep upstream's float32 rounding, and -1 still means None.

With --exit-signal-handler, upstream also reads one flag for each rank of the job. That must not
be late, but one read fetches them all.
"""

import functools
import importlib
import math
import struct
import sys
from types import ModuleType
from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.hosts.common import loop
from megatron.hotpath.job.hosts.host import Host
from megatron.hotpath.job.step import callers, late
from megatron.hotpath.job.step.check_queue import ranks_where

_dissent: list[late.Late] = []  # whether any rank skipped the last update


def _float32(number: float) -> float:
    try:
        return struct.unpack("f", struct.pack("f", number))[0]
    except OverflowError:
        return math.copysign(math.inf, number)


def _reduce_max(host: Host, stat: Any, group: Any) -> Any:
    alone = torch.distributed.get_world_size(group) == 1
    stat = stat.tensor if isinstance(stat, late.Late) else -1.0 if stat is None else stat
    if isinstance(stat, torch.Tensor):  # a norm, so never -1
        value, never_none = stat.detach().to(late.device(), torch.float32, copy=True), True
    elif alone:
        result = _float32(stat)
        return None if result == -1 else result
    else:
        value, never_none = late.on_device(_float32(stat), torch.float32), stat >= 0
    if not alone:
        torch.distributed.all_reduce(value, torch.distributed.ReduceOp.MAX, group)
    if never_none:
        return callers.number(value)
    result = float(late.Late(value))
    return None if result == -1 else result


def _logical_and(host: Host, updated: bool, group: Any) -> bool:
    if torch.distributed.get_world_size(group) == 1:
        return updated is True
    if _dissent and _dissent.pop():
        raise RuntimeError(
            "Another model-parallel rank skipped the last update while this one made it. "
            "An optimizer that does that needs --hotpath-disable step-tail."
        )
    vote = late.on_device(updated is True, torch.int32)
    torch.distributed.all_reduce(vote, torch.distributed.ReduceOp.MIN, group)
    if updated is not True:
        return False
    if host.may_skip_updates():
        return bool(vote.item())
    _dissent.append(late.Late(vote == 0))  # the vote is unanimous, which the next step confirms
    return True


def _for_the_loop(target: str, first_parameter: str, ours: Function) -> Swap:
    """Any other caller gets upstream's function."""

    def replace(original: Function, module: ModuleType) -> Function:
        @functools.wraps(original)
        def across_group(*args: Any, **kwargs: Any) -> Any:
            host, caller = loop.running, callers.name_of(sys._getframe(1))
            if not (host and args and caller in (host.functions.train_step, host.functions.log)):
                return original(*args, **kwargs)
            group = next(iter((*args[1:], *kwargs.values())), None)  # each host has its own name
            if group is None:
                state = importlib.import_module("megatron.core.parallel_state")
                group = state.get_model_parallel_group()
            return ours(host, args[0], group)

        return across_group

    return Swap(target, replace, parameters=(first_parameter,))


def _signals(original: Function, module: ModuleType) -> Function:
    def signals_received(self: Any) -> list[int]:
        if not torch.distributed.is_initialized():
            return original(self)
        signalled = set(ranks_where(self._signal_received))
        return [int(rank in signalled) for rank in range(torch.distributed.get_world_size())]

    return signals_received


def swaps(host: Host) -> tuple[Swap, ...]:
    return (
        loop.around_training(host),
        _for_the_loop(host.functions.reduce_for_log, "stat", _reduce_max),
        _for_the_loop(host.functions.agree_on_update, "input", _logical_and),
        Swap(host.functions.signals_received, _signals, provides="one read for all ranks' signals"),
    )
