"""Does what a save and a load do on the GPU, with no checkpoint.

Megatron builds its sharded state dict, as it would. A load then gets each tensor back unchanged,
since the real one reads into those same tensors.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.dist_checkpointing import dict_utils, mapping, state_dict_utils, utils
from megatron.core.utils import unwrap_model
from megatron.training import checkpointing, get_args
from torch.utils._python_dispatch import TorchDispatchMode

_LARGE = 2**16  # elements
_aten = torch.ops.aten


class _UntouchedHostTensors(TorchDispatchMode):
    """Leaves large host tensors unwritten. Some formats gather all of the optimizer's state."""

    def __torch_dispatch__(
        self, op: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op is _aten.zeros.default and torch.Size(args[0]).numel() > _LARGE:
            return torch.empty(args[0], **kwargs)
        if op is _aten.copy_.default and args[0].is_cpu and args[0].numel() > _LARGE:
            return args[0]
        if op is _aten.cat.default and args[0][0].is_cpu and args[0][0].numel() > _LARGE:
            shapes = [torch.empty_like(tensor, device="meta") for tensor in args[0]]
            return torch.empty_like(op(shapes, *args[1:], **kwargs), device="cpu")
        return op(*args, **kwargs)


def _state_dict(model: list[Any], optimizer: Any, scheduler: Any, **for_optimizer: bool) -> Any:
    args, build = get_args(), checkpointing._build_sharded_state_dict_metadata
    metadata = build(args) if "args" in inspect.signature(build).parameters else build()
    return checkpointing.generate_state_dict(
        args,
        unwrap_model(model),
        optimizer,
        scheduler,
        None,
        optim_sd_kwargs={"metadata": metadata, **for_optimizer},
        model_sd_kwargs={"metadata": metadata},
    )


def save(model: list[Any], optimizer: Any, scheduler: Any) -> None:
    with _UntouchedHostTensors():
        mapping.apply_factories(_state_dict(model, optimizer, scheduler))


def load(model: list[Any], optimizer: Any, scheduler: Any, with_optimizer: bool) -> None:
    with _UntouchedHostTensors():
        asked = _state_dict(model, optimizer if with_optimizer else None, None, is_loading=True)
        utils.force_all_tensors_to_non_fp8(asked)
        loaded, local, factories = state_dict_utils.load_preprocess(asked)
        dict_utils.dict_list_map_inplace(
            lambda item: item.data if isinstance(item, mapping.ShardedBase) else item, loaded
        )
        loaded = mapping.apply_factory_merges(dict_utils.merge(loaded, local), factories)
        for number, chunk in enumerate(model):
            chunk.load_state_dict(loaded[f"model{number}" if model[1:] else "model"], strict=False)
        if "optimizer" in loaded:
            optimizer.load_state_dict(loaded["optimizer"])
