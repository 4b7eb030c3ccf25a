"""Cheaper hooks for --overlap-param-gather.

Upstream hooks every module, and each hook asks about each of its parameters in every microbatch.
Only the first question about a bucket in a step has anything to do. We take the hook off modules
that own no parameter, and call upstream's only while one of the module's gathers is unfinished.

After a gather, upstream also inspects each parameter, in case it is quantised or has been moved out
of the buffer. We let it do that again only when a parameter's address has changed.
"""

import functools
import weakref
from types import ModuleType
from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Patch, Swap

_DDP = "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel"
_GROUP = "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup"


def _enable(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def enable_forward_pre_hook(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        # The handles stay: Megatron counts them, and removing one twice is harmless.
        for owner, handle in self.remove_forward_pre_hook_handles.items():
            if not owner._parameters:
                handle.remove()
        return result

    return enable_forward_pre_hook


def _make_hook(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def _make_forward_pre_hook(self: Any) -> Function:
        gather = original(self)
        known: Any = None
        groups: list[Any] = []

        @functools.wraps(gather)  # CUDA graphs accept only hooks that say they are from there
        def hook(owner: torch.nn.Module, *rest: Any) -> None:
            nonlocal known, groups
            if owner is not known:
                found = map(self.param_to_bucket_group.get, owner.parameters(recurse=False))
                known, groups = owner, list(dict.fromkeys(filter(None, found)))
            for group in groups:
                if not group.param_gather_dispatched or group.param_gather_handle is not None:
                    return gather(owner, *rest)

        return hook

    return _make_forward_pre_hook


def _addresses(group: Any) -> list[int]:
    return [t.data_ptr() for bucket in group.buckets for t in (bucket.param_data, *bucket.params)]


def _gathers_in_place(group: Any) -> bool:
    """Whether all of its parameters are plain tensors that live in the gathered buffer."""
    config = group.ddp_config
    if not config.use_distributed_optimizer or config.reuse_grad_buf_for_mxfp8_param_ag:
        return False
    return getattr(group, "num_optimizer_shards", 1) is not None and all(
        bucket.param_data is not None
        and type(param) is torch.nn.Parameter
        and type(param.data) is torch.Tensor
        and param.data_ptr() == bucket.param_data[bucket.param_to_index[param][0] :].data_ptr()
        for bucket in group.buckets
        for param in bucket.params
    )


def _after_gather(original: Function, module: ModuleType) -> Function:
    in_place: weakref.WeakKeyDictionary[Any, list[int] | None] = weakref.WeakKeyDictionary()

    @functools.wraps(original)
    def _post_param_sync(self: Any) -> None:
        if self not in in_place:
            in_place[self] = _addresses(self) if _gathers_in_place(self) else None
        if (known := in_place[self]) is None or known != _addresses(self):
            original(self)

    return _post_param_sync


PATCH = Patch(
    name="param-hooks",
    reason="Every module asks in every microbatch whether its parameters have been gathered.",
    swaps=(
        Swap(f"{_DDP}.enable_forward_pre_hook", _enable),
        Swap(f"{_DDP}._make_forward_pre_hook", _make_hook),
        Swap(f"{_GROUP}._post_param_sync", _after_gather, optional=True),
    ),
)
