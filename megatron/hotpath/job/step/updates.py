"""Tells whether an optimizer is sure to make its update.

Megatron's optimizers skip an update only for an overflow under a loss scale, or for a norm over a
threshold. Any other optimizer, or one that a fork or a script has changed, may skip for any reason.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

from megatron.hotpath.job.step import frames, phases

_STEPS = ("step", "prepare_grads", "step_with_ready_grads")
_CHAINED = ("_step", "_step_with_deferred_mxfp8_param_sync")
_HOME = "megatron.core.optimizer"

# The functions that decide whether to skip.
FUNCTIONS = (
    *(
        f"{_HOME}.optimizer:{kind}Optimizer.{name}"
        for kind in ("Chained", "MixedPrecision", "FP32")
        for name in _STEPS
    ),
    *(f"{_HOME}.optimizer:ChainedOptimizer.{name}" for name in _CHAINED),
    f"{_HOME}.distrib_optimizer:DistributedOptimizer.step_with_ready_grads",
)


def _members(optimizer: Any) -> Iterator[Any]:
    if optimizer is not None:
        yield optimizer
    for member in getattr(optimizer, "chained_optimizers", ()):
        yield from _members(member)


def scales_the_loss(optimizer: Any) -> bool:
    return any(getattr(member, "grad_scaler", None) for member in _members(optimizer))


def _deciding(member: Any) -> Iterator[Any]:
    """Yield an optimizer's step functions, including those of its base classes."""
    for holder in (member, *type(member).__mro__[:-1]):
        for function in map(vars(holder).get, (*_STEPS, *_CHAINED)):
            if isinstance(function, functools.partial) and function.func is phases.run:
                function = function.args[1]
            function = getattr(function, "optimizer_step_func", function)  # in a CUDA graph
            if function and not getattr(function, "__isabstractmethod__", False):
                yield function


def runs_user_code(optimizer: Any) -> bool:
    """Return whether the optimizer's step runs a fork's or a script's code."""
    return any(
        frames.user_wrapper_of(f) for member in _members(optimizer) for f in _deciding(member)
    )


def may_be_skipped(optimizer: Any) -> bool:
    if optimizer is None or scales_the_loss(optimizer) or runs_user_code(optimizer):
        return True
    configs = (getattr(member, "config", None) for member in _members(optimizer))
    return any(getattr(each, "grad_norm_skip_threshold", math.inf) < math.inf for each in configs)
