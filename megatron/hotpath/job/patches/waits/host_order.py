"""Computes a 2-norm on any device, rounded exactly as `torch.norm` rounds it on this CPU.

Without Transformer Engine or Apex, Megatron copies its per-shard norms to the host and
combines them there. A GPU reduction adds in another order, so its last bit differs, and with it
the clipped gradients and every later loss. We do the host's additions, in the host's order, on
the device. The order depends on torch's build and the processor, so it is found by trial.
"""

import functools
import itertools
from typing import NamedTuple

import torch

from megatron.hotpath.job.step import stacks

stacks.declare(__file__, stacks.Role.HOST_ONLY)

_TRIALS = 512


class Order(NamedTuple):
    lanes: int  # partial sums kept side by side, as in a vector register
    fused: bool  # whether a lane squares and adds with a single rounding
    unfused_rest: int  # of the values that fill no register, how many are rounded twice


def norm(values: torch.Tensor, order: Order) -> torch.Tensor:
    """Return the norm over the first dimension of a float32 tensor, adding in that order."""
    rounded = values * values
    exact = values.double().square()  # 48 bits, so adding one and rounding is a fused multiply-add
    whole = len(values) - len(values) % order.lanes

    sums = values.new_zeros((order.lanes, *values.shape[1:]))
    if whole:
        for register in (exact if order.fused else rounded)[:whole].split(order.lanes):
            sums.add_(register)
    total, *lanes = sums.unbind()
    switch = whole + order.unfused_rest
    for term in (*(lanes if whole else ()), *rounded[whole:switch], *exact[switch:]):
        total.add_(term)
    return total.double().sqrt().float()  # torch's float32 square root is not correctly rounded


@functools.cache
def order_for(length: int) -> Order | None:
    """Return the order in which this CPU adds that many values, or None if none of ours fits."""
    generator = torch.Generator().manual_seed(0)  # the run's own generators must not move
    trials = torch.rand(length, _TRIALS, generator=generator, dtype=torch.float32, device="cpu")
    trials[-16:, ::2] *= length**0.5  # so that the rounding of the last few values shows
    expected = torch.stack([torch.norm(trial.contiguous()) for trial in trials.unbind(1)])
    for lanes, fused in itertools.product((8, 16, 4), (False, True)):
        for unfused_rest in range(length % lanes + 1):
            order = Order(lanes, fused, unfused_rest)
            if torch.equal(norm(trials, order), expected):
                return order
    return None


def can_combine(tensors: list[torch.Tensor]) -> bool:
    """Return whether all are plain float32 tensors. FSDP's DTensors need upstream's reductions."""
    return all(type(t) is torch.Tensor and t.dtype is torch.float32 for t in tensors)


def norm_of(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Return the norm of these tensors' norms, as a tensor of one element on their device."""
    norms = torch.stack([torch.linalg.vector_norm(tensor) for tensor in tensors])
    order = order_for(len(norms)) if norms.is_cuda else None
    if order is None:  # on a GPU this is one read, where upstream has one for each shard
        return torch.norm(norms.cpu()).reshape(1).to(norms.device)
    return norm(norms, order).reshape(1)
