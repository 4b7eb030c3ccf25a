"""`hotpath.region("name")`: a timer, an NVTX range and a profiler label at once.

It needs nothing from Megatron, so it works at import, before start-up and without `install()`.
"""

import functools
import inspect
import threading
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch.autograd import profiler

from megatron.hotpath.job.monitors.timers.timer import Mark, Timer, mark_device, on_gpu
from megatron.hotpath.job.step import ranges, stacks

stacks.declare(__file__, stacks.Role.HIDDEN)

timers: dict[str, Timer] = {}


class _OpenRegions(threading.local):
    def __init__(self) -> None:
        # For each name, its open spans, outermost first: NVTX depth, profiler label, CUDA event and
        # host time.
        self.open: dict[str, list[tuple[int, Any, Mark | None, float]]] = defaultdict(list)


_thread = _OpenRegions()


def _label(name: str) -> Any:
    # Under nsys, torch would turn the label into a second NVTX range.
    if torch._C._autograd._profiler_type() == torch._C._profiler.ActiveProfilerType.NVTX:
        return None
    return profiler.record_function(name).__enter__()


class region:
    """Time a block (`with region("name"):`) or a function (`@region("name")`).

    A region inside another of the same name, as in a recursion, is timed once.
    """

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError('a region needs a name: hotpath.region("name")')
        self.name = name

    def __enter__(self) -> None:
        name = self.name
        spans = _thread.open[name]
        depth = ranges.push(name)
        label = _label(name) if profiler._is_profiler_enabled else None
        mark = mark_device() if not spans and on_gpu() else None
        spans.append((depth, label, mark, perf_counter()))

    def __exit__(self, *exception: object) -> None:
        now, name = perf_counter(), self.name
        if not (spans := _thread.open[name]):  # a generator, finished by another thread
            return
        depth, label, mark, began = spans.pop()
        if not spans:
            timer = timers.get(name) or timers.setdefault(name, Timer(name))
            timer.add(now - began, mark)
        if label is not None:
            label.__exit__(None, None, None)
        ranges.close_to(depth)

    def __call__[**P, R](self, function: Callable[P, R]) -> Callable[P, R]:
        lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if any(test(function) for test in lazy):
            raise TypeError(
                f"region {self.name!r} would time only the creation of a generator or coroutine: "
                "use `with hotpath.region(...)` in its body"
            )

        @functools.wraps(function)
        def in_region(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                return function(*args, **kwargs)

        return in_region
