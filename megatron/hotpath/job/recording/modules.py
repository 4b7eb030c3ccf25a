"""Time and activation memory by layer, for `hotpath capture DIR modules`.

Its hooks exist only in the captured steps, and change no number. Every moment of a pass belongs to
one part of one layer. Backward crosses the same borders in reverse, which hooks on tensors show.
"""

import contextlib
import ctypes
import functools
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch

from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.recording.clock import device_clock
from megatron.hotpath.job.step import phases

type Part = tuple[int, str]  # a layer, from 1, and one of its parts
type Row = tuple[int, str, float, float, int]  # then forward and backward ms, and bytes

_OUTSIDE: Part = 0, "outside the layers"
_PASSES = Phase.FORWARD, Phase.BACKWARD
_PARTS = {"self_attention": "attention", "mlp": "mlp", "mlp.experts": "experts"}


def layers_of(chunks: Sequence[Any]) -> list[Any]:
    """Modules with a number, but not those inside one, such as its attention."""

    def search(module: Any) -> Iterator[Any]:
        for child in module.children():
            numbered = isinstance(getattr(child, "layer_number", None), int)
            yield from [child] if numbered else search(child)

    return [layer for chunk in chunks for layer in search(chunk)]


def obstacle(chunks: Sequence[Any]) -> str:
    if not (layers := layers_of(chunks)):
        return "it has no transformer layer"
    if getattr(layers[0].config, "cuda_graph_impl", "none") != "none":
        return "its layers run in CUDA graphs, where no hook is called; take a profile"
    if getattr(layers[0].config, "overlap_moe_expert_parallel_comm", False):
        return "its schedule overlaps forward with backward; take a profile"
    return ""


class _Heap(ctypes.Structure):  # glibc's struct mallinfo2
    _fields_ = [(f"field{index}", ctypes.c_size_t) for index in range(10)]


def _heap_reader() -> Callable[[], int]:
    if (call := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        return lambda: 0
    call.restype = _Heap
    return lambda: (heap := call()).field4 + heap.field7  # in use: mapped, and in arenas


def _first_tensor(*values: Any) -> Any:
    for value in values:
        found = _first_tensor(*value) if isinstance(value, list | tuple) else value
        if isinstance(found, torch.Tensor):
            return found
    return None


class ModuleWindow(phases.Listener):
    order = phases.Order.AUDIT

    def __init__(
        self, steps: range, chunks: Sequence[Any], deliver: Callable[[list[Row]], None]
    ) -> None:
        self._steps, self._chunks, self._deliver = steps, chunks, deliver
        self._clock = device_clock()
        self._in_use = torch.cuda.memory_allocated if self._clock else _heap_reader()
        self._hooks = contextlib.ExitStack()
        self._steps_seen = 0
        self._phase: Phase | None = None  # FORWARD or BACKWARD, in a pass
        self._open: list[Part] = []
        self._hooked: Callable[[], Any] = lambda: None  # the last tensor that got a hook
        # When a part ended, the bytes in use, and when the next began, in which phase.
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
        for layer in layers_of(self._chunks):
            inside = dict(layer.named_modules())
            for path, name in {"": "rest", **_PARTS}.items():
                if (module := inside.get(path)) is not None:
                    begin = functools.partial(self._begin, (layer.layer_number, name))
                    add = self._hooks.enter_context
                    add(module.register_forward_pre_hook(begin, with_kwargs=True))
                    add(module.register_forward_hook(self._end))

    def _begin(self, part: Part, _module: Any, args: Any, kwargs: Any) -> None:
        if self._phase:
            self._on_the_way_back(_first_tensor(args, kwargs.get("hidden_states")), self._open[-1])
            self._open.append(part)
            self._cross(part)

    def _end(self, _module: Any, _args: Any, output: Any) -> None:
        if self._phase:
            self._on_the_way_back(_first_tensor(output), self._open.pop())
            self._cross(self._open[-1])

    def _on_the_way_back(self, tensor: Any, part: Part) -> None:
        """Of several borders at one tensor, backward goes on from the first."""
        if tensor is not None and tensor.requires_grad and tensor is not self._hooked():
            self._hooked = weakref.ref(tensor)
            tensor.register_hook(lambda _gradient: self._cross(part))

    def _cross(self, part: Part | None) -> None:
        # Twice, since reading the memory takes time that is no part's.
        now = self._clock.mark if self._clock else time.perf_counter
        self._borders.append((now(), self._in_use(), now(), self._phase, part))

    def _rows(self) -> list[Row]:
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
                grown[part] += (after - before) * (phase is Phase.FORWARD)
        forwards = sum(border[3:] == (Phase.FORWARD, None) for border in self._borders)
        microbatches = max(1, forwards // len(self._chunks))
        forward, backward = ms.values()
        return [
            (*part, forward[part], backward.get(part, 0.0), grown[part] // microbatches)
            for part in sorted(forward)
        ]
