"""Lets the distributed optimizer resume where neither Transformer Engine nor Apex is installed.

Megatron then uses torch's Adam, which counts steps per parameter, and trips over that count three
times in a load: it asserts that a new optimizer has one, gives all parameters the same tensor
(which Adam then increments once for each), and overwrites it with the placeholder's.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import NotNeeded, Patch, Swap


def _state_dict(original: Function) -> Function:
    def state_dict(self: Any) -> Any:
        state = self.optimizer.state
        if state:
            return original(self)
        first = next(p for group in self.optimizer.param_groups for p in group["params"])
        state[first] = {"step": torch.zeros(())}
        try:
            return original(self)
        finally:
            del state[first]

    return state_dict


def _load_state_dict(original: Function) -> Function:
    def load_state_dict(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"] = state["step"].clone()

    return load_state_dict


def _set_states(original: Function) -> Function:
    def set_states(self: Any, model_param: Any, tensors: dict[str, Any]) -> None:
        group, index = self.model_param_group_index_map[model_param]
        state = self.optimizer.state[self.optimizer.param_groups[group]["params"][index]]
        with torch.no_grad():  # in fp32, upstream copies into a view of the parameter itself
            original(self, model_param, tensors | {k: state[k] for k in state.keys() & {"step"}})

    return set_states


def _swap(method: str, wrap: Callable[[Function], Function]) -> Swap:
    def replace(original: Function, module: ModuleType) -> Function:
        if module.HAVE_APEX_OR_TE:
            raise NotNeeded("a fused Adam is installed")
        return wrap(original)

    target = f"megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.{method}"
    return Swap(target, replace, needs=("HAVE_APEX_OR_TE",))


PATCH = Patch(
    name="optimizer-resume",
    reason="Without Transformer Engine or Apex, the distributed optimizer cannot be loaded.",
    swaps=(
        _swap("state_dict", _state_dict),
        _swap("load_state_dict", _load_state_dict),
        _swap("_set_main_param_and_optimizer_states", _set_states),
    ),
    essential=True,
)
