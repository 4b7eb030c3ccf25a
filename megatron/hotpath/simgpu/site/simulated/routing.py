"""Gives the experts their tokens without values, where a dispatcher would read counts of zero.

Every expert gets an equal share. With expert parallelism, this rank's get `imbalance` times that.
"""

import functools
import math
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from simulated import library

imbalance = 1.0  # `hotpath plan` raises this for one step


def _shares(dispatcher: Any, module: ModuleType, tokens: int) -> Tensor:
    """Return how many of `tokens` go to each of the model's experts, if routing is balanced."""
    config = dispatcher.config
    each, left = divmod(tokens * config.moe_router_topk, config.num_moe_experts)
    shares = each + (torch.arange(config.num_moe_experts, device="cpu") < left)
    if factor := config.moe_expert_capacity_factor:
        shares = (shares * min(factor, 1)).ceil().long()
    return _padded(config, module, shares)


def _padded(config: Any, module: ModuleType, counts: Tensor) -> Tensor:
    if not getattr(config, "moe_router_padding_for_quantization", False):
        return counts
    multiple = module.get_align_size_for_quantization(config)
    return (counts + multiple - 1) // multiple * multiple


def _received(dispatcher: Any, module: ModuleType, shares: Tensor) -> Tensor:
    """Return how many tokens each of this rank's experts gets from one sender."""
    config, own = dispatcher.config, shares[dispatcher.local_expert_indices]
    # An expert cannot get a token twice, or more than its capacity.
    most = config.num_moe_experts / config.moe_router_topk
    most = min(most, dispatcher.ep_size, max(config.moe_expert_capacity_factor or math.inf, 1))
    return _padded(config, module, (own.double() * min(imbalance, most)).ceil().long())


def _all_to_all(module: ModuleType) -> None:
    fetch = module.MoEAlltoAllTokenDispatcher._maybe_dtoh_and_synchronize

    @functools.wraps(fetch)
    def fetch_counts(self: Any, point: str, tokens_per_expert: Any = None) -> Any:
        tokens_per_expert = fetch(self, point, tokens_per_expert)
        if library.has_values.value or self.drop_and_pad or point != self.cuda_dtoh_point:
            return tokens_per_expert
        # A benchmark may be timing this call, so the counts are worked out once.
        known, key = (
            vars(self).setdefault("simulated_counts", {}),
            (len(self.routing_map), imbalance),
        )
        if key not in known:
            shares = _shares(self, module, len(self.routing_map))
            sent = shares.view(self.ep_size, -1).sum(1).numpy()
            received = _received(self, module, shares)
            known[key] = sent, received, received * self.ep_size * self.tp_size, int(received.sum())
        sent, received, from_all, from_each = known[key]
        tokens_per_expert.copy_(from_all)
        if torch.is_tensor(self.num_out_tokens):
            self.num_out_tokens.fill_(int(sent.sum()))
        if self.input_splits is not None:
            self.input_splits[:], self.output_splits[:] = sent, from_each
            self.output_splits_tp[:] = from_each * self.ep_size
        if self.num_local_experts > 1 and not self.num_global_tokens_per_local_expert.is_cuda:
            self.num_global_tokens_per_local_expert.copy_(received)
        return tokens_per_expert

    module.MoEAlltoAllTokenDispatcher._maybe_dtoh_and_synchronize = fetch_counts


def _all_gather(module: ModuleType) -> None:
    postprocess = module.MoEAllGatherTokenDispatcher.dispatch_postprocess

    @functools.wraps(postprocess)
    def dispatch_postprocess(self: Any, hidden_states: Tensor, probs: Tensor) -> Any:
        received = _received(self, module, _shares(self, module, len(hidden_states)))
        with mock.patch("torch.Tensor.cpu", lambda counts: counts.to("cpu").copy_(received)):
            tokens, counts, _ = postprocess(self, hidden_states, probs)
        self.local_probs = probs.reshape(-1)[: len(tokens)].clone()  # `masked_select` gave none
        return tokens, counts, self.local_probs

    module.MoEAllGatherTokenDispatcher.dispatch_postprocess = dispatch_postprocess


def install(module: ModuleType) -> None:
    _all_to_all(module)
    if not library.has_values.value:  # with values, tests need Megatron's own method here
        _all_gather(module)
