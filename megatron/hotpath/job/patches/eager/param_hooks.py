"""Makes the hooks of --overlap-param-gather cheaper.

Upstream hooks every module, and each hook asks about each of its parameters in every microbatch.
Only the first question about a bucket in a step has anything to do. We take the hook off modules
that own no parameter, and call upstream's only while one of the module's gathers is unfinished.

After a gather, upstream also inspects each parameter, in case it is quantised or has been moved out
of the buffer. We let it do that again only when a parameter's address has changed.
"""

import functools
import weakref
from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import ITSELF, Patch, Swap, current

_NAME = "param-hooks"
_DDP = "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel"
_GROUP = "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup"
_UNDER_THE_HOOK = (
    "DistributedDataParallel._make_forward_pre_hook",
    "DistributedDataParallel._finish_param_sync_for_bucket_group",
    f"{_GROUP}.finish_param_sync",
)
_QUANTISED = (
    "_param_uses_quantized_storage",
    "is_grouped_tensor",
    "is_float8tensor",
    "is_nvfp4tensor",
)


def _is_plain(ddp: Any) -> bool:
    """Return whether DDP and its bucket groups are upstream's classes. A subclass may do more."""
    kinds = set(map(type, (ddp, *ddp.bucket_groups, *ddp.expert_parallel_bucket_groups)))
    return {f"{kind.__module__}:{kind.__name__}" for kind in kinds} <= {_DDP, _GROUP}


def _enable(original: Function) -> Function:
    def enable_forward_pre_hook(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if not _is_plain(self):
            return result
        # The handles stay: Megatron counts them, and removing one twice is harmless.
        for owner, handle in self.remove_forward_pre_hook_handles.items():
            if not owner._parameters:
                handle.remove()
        return result

    return enable_forward_pre_hook


def _make_hook(original: Function) -> Function:
    def _make_forward_pre_hook(self: Any) -> Function:
        gather = original(self)
        if current.engine is None or not _is_plain(self):
            return gather
        aside = current.engine.aside  # this hook outlives a patch that steps aside
        known: Any = None
        groups: list[Any] = []

        @functools.wraps(gather)  # CUDA graphs accept only hooks whose module is DDP's
        def hook(owner: torch.nn.Module, *rest: Any) -> None:
            nonlocal known, groups
            if _NAME in aside:
                return gather(owner, *rest)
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
    """Return whether all of a group's parameters are plain tensors in the gathered buffer."""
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


def _after_gather(original: Function) -> Function:
    in_place: weakref.WeakKeyDictionary[Any, list[int] | None] = weakref.WeakKeyDictionary()

    def _post_param_sync(self: Any) -> None:
        if self not in in_place:
            in_place[self] = _addresses(self) if _gathers_in_place(self) else None
        if (known := in_place[self]) is None or known != _addresses(self):
            original(self)

    return _post_param_sync


PATCH = Patch(
    name=_NAME,
    reason="Every module asks in every microbatch whether its parameters have been gathered.",
    swaps=(
        Swap(f"{_DDP}.enable_forward_pre_hook", _enable, stands_for=(ITSELF, *_UNDER_THE_HOOK)),
        Swap(f"{_DDP}._make_forward_pre_hook", _make_hook, stands_for=_UNDER_THE_HOOK),
        Swap(
            f"{_GROUP}._post_param_sync",
            _after_gather,
            optional=True,
            stands_for=(ITSELF, *_QUANTISED),
        ),
    ),
)
