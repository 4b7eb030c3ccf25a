"""Keeps each step's numbers and time, and counts the waits of one step.

Nothing is read until training has ended. A read would add a wait, and would hide a patch that hands
on a value too early.
"""

import contextlib
import dataclasses
import time
from collections.abc import Mapping
from typing import Any

import torch

from megatron.hotpath.base import settings
from megatron.hotpath.formats import verification
from megatron.hotpath.job.loops import Loop
from megatron.hotpath.job.monitors.audit.sites import SiteCounter
from megatron.hotpath.job.monitors.audit.window import watching

# Where these are in the tuple that `train_step` returns, after the losses.
_RETURNED = {verification.SKIPPED: 1, "grad norm": 5, "zeros in grad": 6}
_LEAST_WARM_UP_STEPS = 2


@dataclasses.dataclass
class _Step:
    number: int
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    seconds: float | None = None

    def keep(self, values: Mapping[Any, Any]) -> None:
        for key, value in values.items():
            name = str(key)
            while name in self.values:  # a script may run a step twice, or evaluate several sets
                name += "'"
            self.values[name] = _kept(value)


def _kept(value: Any) -> Any:
    """Copy the tensors in a value, on their device. A CUDA graph overwrites its outputs."""
    if isinstance(value, list | tuple):
        return [_kept(each) for each in value]
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _exact(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        value = value.reshape(-1).tolist()
    if isinstance(value, list):
        return " ".join(map(_exact, value))
    return repr(float(value)) if hasattr(value, "__float__") else repr(value)


def is_a_steps_result(result: Any) -> bool:
    long_enough = isinstance(result, tuple) and len(result) > max(_RETURNED.values())
    return long_enough and isinstance(result[0], Mapping)


class Observer:
    def __init__(self, loop: Loop, most_steps: int) -> None:
        self.steps_ended = 0
        self.losses: dict[str, None] = {}
        self.waits: verification.Waits | None = None
        self._loop = loop
        self._steps: list[_Step] = []
        self._began = time.perf_counter()
        self._counter: SiteCounter | None = None
        self._counting = contextlib.ExitStack()

        first = loop.steps_done() + 1
        last = min(first + most_steps - 1, loop.setting("train", "train_iters") or 1 << 62)
        planned = range(first, last + 1)
        self._untimed = max(_LEAST_WARM_UP_STEPS, len(planned) // 4)  # the first so many steps
        # The last quiet step, or failing that the last that only prints. Not the first: it sets up.
        later = reversed(planned[1:][-100:])
        self._to_count = min(later, key=lambda n: (self._pauses(n), self._prints(n)), default=None)

    def _is_due(self, step: int, section: str, interval: str) -> bool:
        every = self._loop.setting(section, interval)
        return bool(every) and step % every == 0

    def _prints(self, step: int) -> bool:
        return self._is_due(step, "logger", "log_interval")

    def _pauses(self, step: int) -> bool:
        saves = self._is_due(step, "checkpoint", "save_interval")
        return saves or self._is_due(step, "validation", "eval_interval")

    @property
    def is_in_a_step(self) -> bool:
        return len(self._steps) > self.steps_ended

    def trained(self, result: tuple[Any, ...]) -> None:
        """Keep what `train_step` has returned."""
        if not self.is_in_a_step:
            self._steps.append(_Step(self._loop.step_under_way()))
        self.losses |= dict.fromkeys(map(str, result[0]))
        self._steps[-1].keep(result[0])
        self._steps[-1].keep({name: result[index] for name, index in _RETURNED.items()})

    def evaluated(self, losses: Mapping[Any, Any]) -> None:
        if self._steps:
            self._steps[-1].keep({f"validation {key}": value for key, value in losses.items()})

    def end_step(self) -> None:
        step = self._steps[-1]
        self.steps_ended += 1
        if self._counter is not None:
            self._counting.close()
            sites, self._counter = dict(self._counter.sites), None
            waits = (site for site in sites if site.cause == "host_sync" and not site.background)
            count = sum(sites[site].count for site in waits)
            self.waits = verification.Waits(step.number, count, self._prints(step.number))
            self._untimed = max(self._untimed, self.steps_ended + 1)  # Python respecialises code
        elif self.steps_ended > self._untimed and not self._pauses(step.number):
            step.seconds = time.perf_counter() - self._began

    def begin_step(self) -> None:
        """Start the clock of the step that follows the one just ended, or count its waits."""
        if self.waits is None and self._to_count and self._steps[-1].number + 1 >= self._to_count:
            self._counter = self._counting.enter_context(
                watching(gpu=settings.current.device == "cuda")
            )
        self._began = time.perf_counter()

    def close(self) -> None:
        self._counting.close()

    def read(self) -> list[verification.Step]:
        """Return every step's numbers. This waits for the GPU."""
        return [
            verification.Step(
                step.number, {name: _exact(v) for name, v in step.values.items()}, step.seconds
            )
            for step in self._steps
        ]
