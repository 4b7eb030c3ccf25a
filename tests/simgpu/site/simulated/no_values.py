"""Give Megatron usable answers where it cannot work with the zeros read without --values."""

import functools
import os

import torch.distributed as dist

from simulated import library


def fake_other_ranks():
    """Let rank 0 of many run alone: it connects to no rank, and gathers its own object from all."""
    init, new_group, gather = dist.init_process_group, dist.new_group, dist.all_gather_object

    @functools.wraps(init)
    def init_process_group(*args, **kwargs):
        if "SIMGPU_RANK_0_OF" in os.environ:
            size = int(os.environ["WORLD_SIZE"])
            kwargs |= {"store": dist.HashStore(), "rank": 0, "world_size": size}
        return init(*args, **kwargs)

    @functools.wraps(new_group)
    def new_group_without_gloo(*args, **kwargs):
        if "SIMGPU_RANK_0_OF" in os.environ and kwargs.get("backend") == "gloo":
            kwargs["backend"] = "nccl"  # gloo would wait for the others to connect
        return new_group(*args, **kwargs)

    @functools.wraps(gather)
    def all_gather_object(gathered, own, *args, **kwargs):
        if library.has_values.value:
            return gather(gathered, own, *args, **kwargs)
        gathered[:] = [own] * len(gathered)

    dist.init_process_group, dist.new_group = init_process_group, new_group_without_gloo
    dist.all_gather_object = all_gather_object


def route_evenly(module):
    """Give every expert the same number of tokens, where the all-to-all dispatcher reads them."""
    dispatcher = module.MoEAlltoAllTokenDispatcher
    fetch = dispatcher._maybe_dtoh_and_synchronize

    @functools.wraps(fetch)
    def fetch_counts(self, point, tokens_per_expert=None):
        tokens_per_expert = fetch(self, point, tokens_per_expert)
        if library.has_values.value or self.drop_and_pad or point != self.cuda_dtoh_point:
            return tokens_per_expert
        each, left = divmod(self.num_out_tokens, self.num_experts)
        assert not left, "the simulated GPU needs tokens that divide evenly among the experts"
        tokens_per_expert.fill_(each * self.ep_size * self.tp_size)
        if self.input_splits is not None:
            self.input_splits[:] = self.output_splits[:] = each * self.num_local_experts
            self.output_splits_tp[:] = self.num_out_tokens
        if self.num_local_experts > 1 and not self.num_global_tokens_per_local_expert.is_cuda:
            self.num_global_tokens_per_local_expert.fill_(each)
        return tokens_per_expert

    dispatcher._maybe_dtoh_and_synchronize = fetch_counts
