"""The collectives behind a printed timer. Every rank must call them, whatever timers it has."""

import hashlib
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from megatron.hotpath.job.step import late


def alone() -> bool:
    return not dist.is_initialized() or dist.get_world_size() == 1


def agree(names: Iterable[str]) -> list[str]:
    """Every name that any rank has. Where all have the same, that costs two numbers."""
    own = list(names)
    if alone():
        return own
    digest = int.from_bytes(hashlib.blake2b(ascii(own).encode(), digest_size=7).digest())
    extremes = torch.tensor([digest, -digest], device=late.device())
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    highest, minus_lowest = extremes.tolist()
    if highest == -minus_lowest:
        return own
    lists: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(lists, own)
    return list(dict.fromkeys(name for theirs in lists for name in theirs))


def gather(figures: list[Any]) -> torch.Tensor:
    """Every rank's figures on the host, with the rank as a new first dimension."""
    own = torch.tensor(figures, dtype=torch.float32, device="cpu")
    if alone():
        return own[None]
    everyone = torch.zeros((dist.get_world_size(), *own.shape), device=late.device())
    everyone[dist.get_rank()] = own
    dist.all_reduce(everyone)  # the flat all-gather has a different name in each torch
    return everyone.cpu()
