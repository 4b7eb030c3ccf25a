"""Measures time and activation memory by layer, for `hotpath capture DIR modules`.

The hooks exist only in the captured steps, and change no result. Every moment of a pass belongs to
one part of one layer. Module hooks mark the borders between parts in forward. Backward crosses the
same borders in reverse, which hooks on tensors mark.
"""

import contextlib
import ctypes
import functools
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.formats.request import Module
from megatron.hotpath.job.loops import Loop
from megatron.hotpath.job.step import phases
from megatron.hotpath.job.step.clock import device_clock


class Part(NamedTuple):
    layer: int  # from 1
    name: str


_OUTSIDE = Part(0, "outside the layers")
_PASSES = Phase.FORWARD, Phase.BACKWARD
_PARTS = {"self_attention": "attention", "mlp": "mlp", "mlp.experts": "experts"}


def obstacle(layers: Sequence[Any]) -> str:
    """Return why these layers cannot be measured, or "" if they can."""
    if not layers:
        return "it has no transformer layer"
    if getattr(layers[0].config, "cuda_graph_impl", "none") != "none":
        return "its layers run in CUDA graphs, where no hook is called; take a profile"
    if getattr(layers[0].config, "overlap_moe_expert_parallel_comm", False):
        return "its schedule overlaps forward with backward; take a profile"
    return ""


class _Heap(ctypes.Structure):  # glibc's struct mallinfo2
    _fields_ = [(f"field{index}", ctypes.c_size_t) for index in range(10)]


def _heap_reader() -> Callable[[], int]:
    """Return a function that gives the bytes that malloc has handed out, for a job on a CPU."""
    if (call := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        return lambda: 0
    call.restype = _Heap
    return lambda: (heap := call()).field4 + heap.field7  # hblkhd and uordblks: the bytes in use


def _first_tensor(*values: Any) -> Any:
    for value in values:
        found = _first_tensor(*value) if isinstance(value, list | tuple) else value
        if isinstance(found, torch.Tensor):
            return found
    return None


class ModuleWindow(phases.Listener):
    def __init__(self, steps: range, loop: Loop, deliver: Callable[[list[Module]], None]) -> None:
        self._steps, self._loop, self._deliver = steps, loop, deliver
        self._clock = device_clock()
        self._in_use = torch.cuda.memory_allocated if self._clock else _heap_reader()
        self._hooks = contextlib.ExitStack()
        self._steps_seen = 0
        self._phase: Phase | None = None  # FORWARD or BACKWARD, in a pass
        self._open: list[Part] = []
        self._hooked: Callable[[], Any] = lambda: None  # the last tensor that got a hook
        # For each border: when the last part ended, the bytes in use, when the next part began, the
        # phase, and the next part.
        self._borders: list[tuple[Any, int, Any, Phase | None, Part | None]] = []

    def enter(self, phase: Phase) -> None:
        if phase is Phase.ITERATION and phases.step in self._steps:
            phases.watched[phases.step] = "modules"
            if not self._steps_seen:
                self._add_hooks()
            self._steps_seen += 1
        elif self._steps_seen and phase in _PASSES and Phase.EVALUATION not in phases.stack:
            self._phase, self._open = phase, [_OUTSIDE]
            self._cross(_OUTSIDE)

    def exit(self, phase: Phase) -> None:
        if phase is self._phase:
            self._cross(None)
            self._phase = None

    def close(self) -> None:
        self._hooks.close()
        self._phase = None
        if self._steps_seen:
            with contextlib.suppress(RuntimeError):  # a CUDA error, which the job will raise
                self._deliver(self._rows())

    def _add_hooks(self) -> None:
        for layer in self._loop.layers():
            inside = dict(layer.named_modules())
            for path, name in {"": "rest", **_PARTS}.items():
                if (module := inside.get(path)) is not None:
                    begin = functools.partial(self._begin, Part(layer.layer_number, name))
                    add = self._hooks.enter_context
                    add(module.register_forward_pre_hook(begin, with_kwargs=True))
                    add(module.register_forward_hook(self._end))

    def _begin(self, part: Part, _module: Any, args: Any, kwargs: Any) -> None:
        if self._phase:
            self._cross_in_backward(
                _first_tensor(args, kwargs.get("hidden_states")), self._open[-1]
            )
            self._open.append(part)
            self._cross(part)

    def _end(self, _module: Any, _args: Any, output: Any) -> None:
        if self._phase:
            self._cross_in_backward(_first_tensor(output), self._open.pop())
            self._cross(self._open[-1])

    def _cross_in_backward(self, tensor: Any, part: Part) -> None:
        """Have backward enter `part` when it reaches this tensor's gradient.

        If several borders share a tensor, the first one in forward decides where backward goes on.
        """
        if tensor is not None and tensor.requires_grad and tensor is not self._hooked():
            self._hooked = weakref.ref(tensor)
            tensor.register_hook(lambda _gradient: self._cross(part))

    def _cross(self, part: Part | None) -> None:
        """Mark a border: `part` begins here, or the pass ends if it is None."""
        # Read the clock twice, since reading the memory takes time that belongs to no part.
        now = self._clock.mark if self._clock else time.perf_counter
        self._borders.append((now(), self._in_use(), now(), self._phase, part))

    def _rows(self) -> list[Module]:
        if self._clock:
            torch.cuda.synchronize()
        ms: dict[Phase | None, dict[Part, float]] = {Phase.FORWARD: {}, Phase.BACKWARD: {}}
        grown: Counter[Part] = Counter()
        for (_, before, began, phase, part), (ended, after, *_) in pairwise(self._borders):
            if part is not None:
                took = (
                    self._clock.elapsed_ms(began, ended) if self._clock else 1e3 * (ended - began)
                )
                ms[phase][part] = ms[phase].get(part, 0.0) + took / self._steps_seen
                if phase is Phase.FORWARD:
                    grown[part] += after - before
        forwards = sum(border[3:] == (Phase.FORWARD, None) for border in self._borders)
        microbatches = max(1, forwards // len(self._loop.model()))
        forward, backward = ms.values()
        return [
            Module(*part, forward[part], backward.get(part, 0.0), grown[part] // microbatches)
            for part in sorted(forward)
        ]
