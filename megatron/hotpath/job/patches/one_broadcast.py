"""One broadcast takes a microbatch to its tensor-parallel group.

Upstream makes four or five, even in a group of one. We let its function run, note which tensors it
would send or fill, and move them all as one buffer of bytes.

The shared causal mask is not sent at all: each rank has its own. Only the sender can tell that a
mask is that one, so it says so with the first microbatch, and must keep to it.
"""

import functools
import inspect
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from megatron.hotpath.base.wrapping import Function, shadowed
from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job.step import late, masks

# With these, upstream reads one broadcast to size the next. Each Core has its own names.
_VARYING = ("is_sft", "has_cu_seqlens", "is_hybrid_cp", "dynamic_cp")


def _broadcast_together(tensors: list[Tensor], source: int, group: Any, sending: bool) -> None:
    parts = [(t.reshape(-1) if sending else t.view(-1)).view(torch.uint8) for t in tensors]
    sizes = [len(part) for part in parts]
    buffer = torch.cat(parts) if sending else parts[0].new_empty(sum(sizes))
    torch.distributed.broadcast(buffer, source, group=group)
    if not sending:  # copies, since kernels are chosen by how their inputs are aligned
        torch._foreach_copy_(parts, buffer.split(sizes))


def _sender_says(answer: bool, source: int, group: Any) -> bool:
    flag = late.on_device(answer, torch.int32)
    if flag.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    torch.distributed.broadcast(flag, source, group=group)
    return bool(flag.item())


def _replace(original: Function, module: ModuleType) -> Function:
    names = list(inspect.signature(original).parameters)
    mask_is_shared: bool | None = None

    @functools.wraps(original)
    def get_batch_on_this_tp_rank(*args: Any, **kwargs: Any) -> Any:
        nonlocal mask_is_shared
        given = dict(zip(names, args, strict=False)) | kwargs
        if any(map(given.get, _VARYING)):
            return original(*args, **kwargs)
        group, broadcast = given.get("broadcast_group"), torch.distributed.broadcast
        noted: list[Tensor] = []

        def note(tensor: Tensor, *rest: Any, **options: Any) -> Any:
            if options.get("group", ...) is group:
                return noted.append(tensor)
            return broadcast(tensor, *rest, **options)  # another thread's

        with shadowed(torch.distributed, "broadcast", note):
            batch = original(*args, **kwargs)
        if not noted or torch.distributed.get_world_size(group) == 1:
            return batch

        source, sending = given["broadcast_src_rank"], given["tp_rank"] == 0
        mask = batch.get("attention_mask")
        if len(others := [t for t in noted if t is not mask]) < len(noted):
            if mask_is_shared is None:
                mask_is_shared = _sender_says(masks.is_causal(mask), source, group)
            if mask_is_shared and sending and not masks.is_causal(mask):
                raise RuntimeError(
                    "This microbatch has an attention mask of its own, and the first had the "
                    "causal one. Such a script needs --hotpath-disable causal-mask."
                )
            if mask_is_shared:
                noted, batch["attention_mask"] = others, masks.causal(tuple(mask.shape))
        _broadcast_together(noted, source, group, sending)
        return batch

    return get_batch_on_this_tp_rank


PATCH = Patch(
    name="one-broadcast",
    reason="A microbatch reaches its tensor-parallel group in four or five broadcasts.",
    swaps=(
        Swap(
            "megatron.core.utils:get_batch_on_this_tp_rank",
            _replace,
            parameters=("broadcast_src_rank", "broadcast_group", "tp_rank"),
            optional=True,
        ),
    ),
)
