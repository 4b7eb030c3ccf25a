"""The patches for mixture-of-experts layers, each against the code that it stands in for."""

import inspect
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron.hotpath.job.patches.moe import expert_counts


def bits(*tensors):
    return [(type(t), t.shape, t.stride(), t.detach().view(torch.uint8).tolist()) for t in tensors]


def with_gradients(results, inputs):
    """The results and the inputs' gradients, bit for bit. Some gradients are negative zeros."""
    dice = torch.Generator().manual_seed(1)
    given = [-torch.randn(r.shape, generator=dice).relu().to(r.dtype) for r in results]
    return bits(*results, *torch.autograd.grad(results, inputs, given))


def leaves(*shapes):
    dice = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=dice).requires_grad_() for shape in shapes]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op._opname)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("sizes", "order", "is_ours"),
    [
        ([3, 0, 1, 4, 2, 2], [0, 3, 1, 4, 2, 5], True),  # not its own inverse
        ([0, 0], [1, 0], True),
        ([1, 2, 3], [2, 2, 0], False),
        ([1, 2, 3], [1, 0], False),
    ],
)
def test_sorted_chunks_and_their_gradients_are_stocks(megatron_with, sizes, order, is_ours):
    with megatron_with():
        from megatron.core.transformer.moe.token_dispatcher import sort_chunks_by_idxs as ours

        tokens, probs = inputs = leaves((sum(sizes), 4), (sum(sizes),))
        chunks = torch.tensor(sizes), torch.tensor(order)
        results, stocks = (sort(tokens, *chunks, probs=probs) for sort in (ours, ours.__wrapped__))
        assert ("Reorder" in results[0].grad_fn.name()) == is_ours
        assert with_gradients(results, inputs) == with_gradients(stocks, inputs)
        with torch.inference_mode():
            alone, nothing = ours(tokens.clone(), *chunks)
        assert torch.equal(alone, stocks[0]) and nothing is None


@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_gathered_probabilities_are_stocks_without_a_masked_select(megatron_with, share):
    def dispatch(method):
        routes = torch.rand(12, 6, generator=torch.Generator().manual_seed(2)) < share
        config = SimpleNamespace(moe_permute_fusion=False)
        dispatcher = SimpleNamespace(routing_map=routes, local_expert_indices=[2, 3], config=config)
        inputs = leaves((12, 4), (12, 6))
        with Operations() as operations:
            tokens, counts, probs = method(dispatcher, *inputs)
        assert dispatcher.local_probs is probs
        seen = counts.tolist(), set(vars(dispatcher)), with_gradients([tokens, probs], inputs)
        return seen, operations.names.count("masked_select")

    with megatron_with():
        from megatron.core.transformer.moe.token_dispatcher import MoEAllGatherTokenDispatcher

        ours = MoEAllGatherTokenDispatcher.dispatch_postprocess
        stock, selections = dispatch(ours.__wrapped__)
        assert dispatch(ours) == (stock, selections - 1)
        with (
            torch.inference_mode(),
            mock.patch(f"{__name__}.with_gradients", lambda r, _: bits(*r)),
        ):
            assert dispatch(ours)[0][2] == stock[2][:2]


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bfloat16])
def test_only_exact_expert_counts_leave_torch_compile(megatron_with, dtype):
    """tests/gpu_tests/call_fusions.py compares the counts with those of Inductor's kernel."""
    with megatron_with():
        from megatron.core.transformer.moe.router import TopKRouter

        count = inspect.unwrap(TopKRouter._apply_expert_bias)
    compiled = mock.Mock(wraps=count, _torchdynamo_orig_callable=count)
    counter = torch.ones(3, dtype=dtype)
    router = SimpleNamespace(enable_expert_bias=True, local_tokens_per_expert=counter)
    expert_counts.PATCH.swaps[0].replace(compiled)(router, torch.ones(3, 3).tril().bool())
    assert counter.tolist() == [4, 3, 2] and compiled.called == (dtype is torch.bfloat16)
