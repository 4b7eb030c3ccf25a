"""Sends a microbatch to its tensor-parallel group in one broadcast.

Upstream makes four or five, even in a group of one. We let its function run, note which tensors it
would send or fill, and move them as one buffer of bytes. A large tensor, such as a long sequence's
mask, goes by itself: the buffer would hold it a second time.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron.hotpath.base.wrapping import shadowed
from megatron.hotpath.engine import ITSELF, Call, Patch, Swap

# With one of these options, upstream reads one broadcast to size the next. Names vary by Core.
# `packed-lengths` turns the first two off before we see them.
_VARYING = ("is_sft", "has_cu_seqlens", "is_hybrid_cp", "dynamic_cp")
_LARGE_BYTES = 1 << 20


def _broadcast_together(tensors: list[Tensor], source: int, group: Any, sending: bool) -> None:
    parts = [(t.reshape(-1) if sending else t.view(-1)).view(torch.uint8) for t in tensors]
    sizes = [len(part) for part in parts]
    buffer = torch.cat(parts) if sending else parts[0].new_empty(sum(sizes))
    torch.distributed.broadcast(buffer, source, group=group)
    if not sending:  # copy, since kernels are chosen by how their inputs are aligned
        torch._foreach_copy_(parts, buffer.split(sizes))


@contextlib.contextmanager
def _gathering(call: Call) -> Iterator[None]:
    given = call.arguments
    if any(map(given.get, _VARYING)):
        yield
        return
    group, broadcast = given.get("broadcast_group"), torch.distributed.broadcast
    noted: list[Tensor] = []

    def note(tensor: Tensor, *rest: Any, **options: Any) -> Any:
        if options.get("group", ...) is group:
            return noted.append(tensor)
        return broadcast(tensor, *rest, **options)  # a call from another thread

    with shadowed(torch.distributed, "broadcast", note):
        yield
    if not noted or torch.distributed.get_world_size(group) == 1:
        return

    source, sending = given["broadcast_src_rank"], given["tp_rank"] == 0
    if small := [tensor for tensor in noted if tensor.nbytes <= _LARGE_BYTES]:
        _broadcast_together(small, source, group, sending)
    for tensor in noted:
        if tensor.nbytes > _LARGE_BYTES:
            broadcast(tensor, source, group=group)


PATCH = Patch(
    name="one-broadcast",
    reason="A microbatch reaches its tensor-parallel group in four or five broadcasts.",
    swaps=(
        Swap(
            "megatron.core.utils:get_batch_on_this_tp_rank",
            hook=_gathering,
            parameters=("broadcast_src_rank", "broadcast_group", "tp_rank"),
            optional=True,
            stands_for=(ITSELF,),
        ),
    ),
    fixed_once_training=True,
)
