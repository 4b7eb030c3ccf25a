"""Names a rank's modules and parameters, and finds those with bad weights or gradients."""

import re
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from megatron.hotpath.formats.nan import Parameters
from megatron.hotpath.job.monitors.nan import values

_WRAPPERS = re.compile(r"^(module(\.|$))+")  # DistributedDataParallel and Float16Module
_INDEX = re.compile(r"(?<=\.)\d+$")
_MOST_NAMES = 3


class Named(NamedTuple):
    """A module or a parameter."""

    value: Any
    name: str  # with layers numbered from 0 over the whole model, as in a distributed checkpoint
    local_name: str  # as `named_modules` has it on this rank, where each stage counts from 0
    stage: int  # the virtual stage


class Scan(NamedTuple):
    bad: Parameters
    largest: tuple[float, str] | None = None


class Model:
    def __init__(self, chunks: Sequence[Any], stage: int, stages: int) -> None:
        self.stage_of = {id(chunk): stage + index * stages for index, chunk in enumerate(chunks)}
        self.modules = [
            named for chunk in chunks for named in _modules_of(chunk, self.stage_of[id(chunk)])
        ]
        self.parameters = list(_parameters_of(self.modules))

    def bad_weights(self, deadline: float) -> Parameters:
        bad = [
            index
            for index, each in self._until(deadline)
            if values.fault_in(each.value) in (values.NAN, values.INF)  # -Inf can be a learnt mask
        ]
        return self._listed(bad)

    def scan_gradients(self, deadline: float) -> Scan:
        bad, sizes = [], []
        for index, each in self._until(deadline):
            least, greatest = values.extremes(getattr(each.value, "main_grad", each.value.grad))
            if values.fault_of(least, greatest):
                bad.append(index)
            elif size := max(-least, greatest):
                sizes.append((size, each.name))
        # The last stage's copy of a tied embedding has been summed with the first stage's.
        bad.sort(key=lambda index: not getattr(self.parameters[index].value, "shared", False))
        return Scan(self._listed(bad[::-1]), max(sizes, default=None))

    def _until(self, deadline: float) -> Iterator[tuple[int, Named]]:
        for pair in enumerate(self.parameters):
            if time.monotonic() > deadline:
                raise TimeoutError("reading the parameters took too long")
            yield pair

    def _listed(self, indices: list[int]) -> Parameters:
        names = [self.parameters[index].name for index in indices[:_MOST_NAMES]]
        order = (self.parameters[indices[0]].stage, indices[0]) if indices else (0, 0)
        return Parameters(len(indices), len(self.parameters), names, order)


def _modules_of(chunk: torch.nn.Module, stage: int) -> Iterator[Named]:
    """Yield the modules in forward order, as far as their names tell it.

    The model and its wrappers are all named after the model's class.
    """
    paths = {path: _WRAPPERS.sub("", path) for path, _ in chunk.named_modules()}
    model = type(chunk.get_submodule(max((p for p in paths if not paths[p]), key=len))).__name__
    seen = set()

    def walk(module: Any, name: str, local_name: str) -> Iterator[Named]:
        seen.add(id(module))
        yield Named(module, name or model, local_name or model, stage)
        # Megatron's attention registers its output projection before its input's.
        for key, child in sorted(module.named_children(), key=lambda c: c[0] == "linear_proj"):
            if id(child) in seen:
                continue
            inner, local = (
                _WRAPPERS.sub("", f"{outer}.{key}".lstrip(".")) for outer in (name, local_name)
            )
            if isinstance(number := getattr(child, "layer_number", None), int):
                inner = _INDEX.sub(str(number - 1), inner)
            yield from walk(child, inner, local)

    return walk(chunk, "", "")


def _parameters_of(modules: Sequence[Named]) -> Iterator[Named]:
    seen = set()
    for module, name, local_name, stage in modules:
        for key, parameter in module.named_parameters(recurse=False):
            if id(parameter) not in seen:
                seen.add(id(parameter))
                yield Named(parameter, f"{name}.{key}", f"{local_name}.{key}", stage)
