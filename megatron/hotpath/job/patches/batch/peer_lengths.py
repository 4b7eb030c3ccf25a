"""Sends packed sequences' lengths from host to host within a tensor-parallel group.

Upstream broadcasts them on the GPU. The sender waits to upload their count, and each peer waits to
read that count and then the lengths. We let upstream move the rest of the batch as if it were not
packed, and send the lengths over gloo. A peer's host then waits only for the sender's host.
"""

import contextlib
import importlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from megatron.hotpath.engine import Call
from megatron.hotpath.job.patches.batch import host_copies

KEYS = ("max_seqlen", "cu_seqlens", "cu_seqlens_padded")
_PER_TOKEN = ("tokens", "labels", "loss_mask", "position_ids")
_IS_PACKED = ("has_cu_seqlens", "is_sft")  # the names vary by Core
_IS_DYNAMIC = ("dynamic_cp", "is_hybrid_cp")

_gloo_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _gloo_beside(group: Any) -> Any:
    """Return a gloo group of the same ranks, or None if this job does without gloo.

    It is not registered with torch, whose `new_group` would need every rank of the job to call it.
    """
    if group not in _gloo_groups:
        state = importlib.import_module("megatron.core.parallel_state")
        megatrons = getattr(state, "_DATA_PARALLEL_GROUP_GLOO", None)
        if megatrons is None or dist.get_backend(megatrons) != "gloo":
            return None
        timeout = megatrons._get_backend(torch.device("cpu")).options._timeout
        own = dist.distributed_c10d._get_process_group_store(group)  # public only from torch 2.9
        store = dist.PrefixStore("hotpath-lengths", own)
        _gloo_groups[group] = dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
    return _gloo_groups[group]


def _send(gloo: Any, tensors: list[Any]) -> None:
    parts = []
    for tensor in tensors:
        values = torch.empty(0) if tensor is None else host_copies.on_host(tensor)
        parts.append((tensor.cpu() if values is None else values).flatten().int())
    peers = [peer for peer in range(gloo.size()) if peer != gloo.rank()]
    messages = torch.tensor([len(part) for part in parts]), torch.cat(parts)
    for work in [gloo.send([message], peer, 0) for message in messages for peer in peers]:
        work.wait()


def _receive(gloo: Any, source: int, count: int, samples: int) -> list[Any]:
    sizes = torch.empty(count, dtype=torch.int64)
    gloo.recv([sizes], source, 0).wait()
    values = torch.empty(int(sizes.sum()), dtype=torch.int32)
    gloo.recv([values], source, 0).wait()
    longest, *ends = values.split(sizes.tolist())
    parts = [longest, *(part.view(samples, -1) if len(part) else None for part in ends)]
    remember = not host_copies.script_may_write_unseen()
    return [None if part is None else host_copies.upload(part, remember) for part in parts]


def _is_a_middle_stage(given: dict[str, Any]) -> bool:
    roles = ("mtp_on_this_rank", "is_pipeline_first_stage", "is_pipeline_last_stage")
    return given.get("pipeline_model_parallel_size", 1) > 1 and not any(map(given.get, roles))


@contextlib.contextmanager
def _sharing(call: Call, given: dict[str, Any], gloo: Any) -> Iterator[None]:
    # The other broadcasts go first: if the sender hangs, its peers' collectives then show that.
    yield
    batch, sending = call.result, given["tp_rank"] == 0
    keys = KEYS if given["cp_size"] > 1 else KEYS[:2]
    if _is_a_middle_stage(given):  # upstream leaves it the lengths alone
        batch.update(dict.fromkeys((*_PER_TOKEN, "attention_mask") if sending else _PER_TOKEN))
    if gloo is not None and sending:
        _send(gloo, [batch[key] for key in keys])
    elif gloo is not None:
        source = dist.get_group_rank(given["broadcast_group"], given["broadcast_src_rank"])
        received = _receive(gloo, source, len(keys), given["micro_batch_size"])
        batch.update(zip(keys, received, strict=True))


def share(call: Call) -> contextlib.AbstractContextManager[None] | None:
    """Take the lengths out of a call of `get_batch_on_this_tp_rank`, and send them ourselves.

    Every rank of the group decides alike, whether or not the sender has the lengths on the host.
    """
    given = call.arguments
    switch = next(filter(call.kwargs.get, _IS_PACKED), None)
    if switch is None or any(map(given.get, _IS_DYNAMIC)) or not torch.cuda.is_available():
        return None
    ends = given["batch"].get("cu_seqlens") if given["tp_rank"] == 0 else None
    if ends is not None and getattr(ends, "dtype", None) != torch.int32:
        return None  # upstream raises
    group, gloo = given["broadcast_group"], None
    if group is None or torch.cuda.is_current_stream_capturing():
        return None
    if group.size() > 1 and (gloo := _gloo_beside(group)) is None:
        return None
    call.kwargs[switch] = False
    return _sharing(call, given, gloo)
