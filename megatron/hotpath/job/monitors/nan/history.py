"""Keeps the last steps' loss, gradient norm and loss scale, at no cost to a step.

The hook on `training_log` is a deque's own `append`, so it runs no Python, and nothing is read from
the GPU until the job ends.
"""

import math
from collections import deque
from typing import Any, NamedTuple

from megatron.hotpath.engine import Call

_STEPS = 8

calls: deque[Call] = deque(maxlen=_STEPS)


class Logged(NamedTuple):
    step: int
    loss: float | None
    grad_norm: float | None
    loss_scale: float | None
    skipped: bool

    @property
    def spoiled_the_weights(self) -> bool:
        # A norm of Inf may only have overflowed, and clipping then zeroes the gradients.
        return not self.skipped and self.grad_norm is not None and math.isnan(self.grad_norm)


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):  # None, or a tensor of several numbers
        return None


def read(last_step: int) -> list[Logged]:
    """Return the steps that were logged, oldest first. Only the last stage has their losses."""
    rows = []
    for step, call in enumerate(calls, last_step + 1 - len(calls)):
        given = call.arguments
        losses = given.get("loss_dict") or {}
        loss = losses.get("lm loss", next(iter(losses.values()), None))
        norm, scale = _number(given.get("grad_norm")), _number(given.get("loss_scale"))
        skipped = bool(given.get("skipped_iter"))
        rows.append(Logged(given.get("iteration", step), _number(loss), norm, scale, skipped))
    return rows
