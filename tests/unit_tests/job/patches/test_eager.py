"""The patches that spare the host work, each against the code that it stands in for."""

import inspect
import itertools
import resource
import weakref
from unittest import mock

import pytest
import torch

from megatron.hotpath.engine import Swap
from megatron.hotpath.engine.hooks import Hooks
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.patches.eager import fusions
from megatron.hotpath.job.patches.eager.stack_room import SLOTS
from megatron.hotpath.job.step import phases


def rotated(rotate, batch, dtype, width=16, **options):
    """The result, its strides, and the gradient of a projection that is used twice."""
    dice = torch.Generator().manual_seed(0)
    projected = torch.randn(8, batch, 4, 48, generator=dice).to(dtype).requires_grad_()
    angles = torch.randn(8, 1, 1, width, generator=dice)
    queries = projected[..., 16:32]
    results = [rotate(queries, angles, **options) for _ in range(2)]
    angles.mul_(2)
    results.append(rotate(queries, angles, **options))
    sum((r * torch.randn(r.shape, generator=dice)).sum() for r in (*results, queries)).backward()
    return [(r.tolist(), r.stride()) for r in results], projected.grad.tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rotary_interleaved": True, "mscale": 1.3},
        {"width": 8},
        {"multi_latent_attention": False},  # as Core 0.18 calls it
        {"mla_rotary_interleaved": True},
        {"mla_rotary_interleaved": True, "mscale": 1.3},
        {"mla_rotary_interleaved": True, "rotary_interleaved": True},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:multi_latent_attention")
def test_rope_gives_stocks_bits(megatron_with, options):
    with megatron_with():
        from megatron.core.models.common.embeddings import rope_utils

        ours, latent = rope_utils._apply_rotary_pos_emb_bshd, "mla_rotary_interleaved"
        is_stocks = "width" in options or {latent, "rotary_interleaved"} <= options.keys()
        if latent not in inspect.signature(ours).parameters:  # up to Core 0.18
            options = {k.replace(latent, "multi_latent_attention"): v for k, v in options.items()}
        for case in itertools.product((1, 3), (torch.float32, torch.bfloat16)):
            assert rotated(ours, *case, **options) == rotated(ours.__wrapped__, *case, **options)
        with mock.patch.object(torch, "cos", wraps=torch.cos) as cos:
            rotated(ours, 1, torch.float32, **options)
        assert cos.call_count == (3 if is_stocks else 2)


def test_rope_tables_survive_inference_mode_and_a_write_through_data(megatron_with):
    with megatron_with():
        from megatron.core.models.common.embeddings import rope_utils

        ours, queries = rope_utils._apply_rotary_pos_emb_bshd, torch.ones(8, 1, 4, 16)
        with torch.inference_mode():
            cached = torch.rand(8, 1, 1, 16)
        for angles in (cached, cached.clone()):
            with torch.inference_mode(), torch.enable_grad():
                ours(queries, angles)
            ours(queries.clone().requires_grad_(), angles).sum().backward()
        angles.data.mul_(2)
        turned = phases.run(Phase.FORWARD, ours, queries, angles)
        assert torch.equal(turned, ours.__wrapped__(queries, angles))


def test_the_causal_mask_is_stocks_and_lives_only_while_a_layer_holds_it(megatron_with):
    with megatron_with():
        from megatron.core.fusions.fused_softmax import get_default_causal_mask as mask_of

        stock = inspect.unwrap(mask_of)(5)
        with torch.inference_mode():
            for_inference = mask_of(5)
        scores = torch.ones(5, 5, requires_grad=True).masked_fill(mask_of(5), 0)
        shared = mask_of(5)
        assert torch.equal(shared, stock) and shared is not for_inference
        assert shared.data_ptr() == scores.grad_fn._saved_mask.data_ptr()
        shared[0, 0] = True
        assert torch.equal(mask_of(5), stock) and mask_of(6).shape == (6, 6)
        unheld = weakref.ref(mask_of(5))
        assert unheld() is None


def dropout_add(with_bias, residual, rate):
    x, bias = with_bias
    return residual + torch.nn.functional.dropout(x if bias is None else x + bias, rate)


def varied_calls(compile_):
    """For each call, which compiled graph ran and what it gave."""
    ran, numbers, seen = [], itertools.count(), []

    def compiler(graph, examples):
        number = next(numbers)
        return lambda *inputs: ran.append(number) or graph(*inputs)

    def call(rows=4, rate=0.5, bias=True, dtype=torch.float32, twice=False, turned=False):
        x, residual = torch.randn(2, rows, 4).to(dtype)
        x = x.T if turned else x
        for _ in range(3):
            result = fusion((x, torch.ones(4) if bias else None), x if twice else residual, rate)
            seen.append((ran.pop(), result.tolist()))

    torch._dynamo.reset()
    torch.manual_seed(0)
    fusion = compile_(dropout_add, compiler)
    with torch._dynamo.config.patch(recompile_limit=32):
        for change in ({"bias": False}, {"dtype": torch.bfloat16}, {"twice": True}, {"turned": 1}):
            call(), call(**change)
        for context in (torch.no_grad(), torch.autocast("cpu"), torch.inference_mode()):
            call()
            with context:
                call()
        call(rows=6), call(), call(rows=7), call(rate=0.25), call()
    return seen


def as_stock(function, compiler):
    def inductor(*args):
        return compiler(*args)

    return torch.compile(function, backend=inductor)


def test_a_fusion_runs_the_graph_that_dynamo_would_and_mostly_without_it():
    stock = varied_calls(as_stock)
    with mock.patch.object(fusions, "_Shortcut", wraps=fusions._Shortcut) as learning:
        assert varied_calls(fusions.direct) == stock
    assert len({graph for graph, _ in stock}) > 8
    assert learning.call_count < len(stock) / 2


def test_no_depth_of_stack_makes_calls_fault_pages():
    def call_often(depth):
        if depth:
            return call_often(depth - 1)
        for _ in range(100):
            (lambda: None)()

    def worst():
        faults = [resource.getrusage(resource.RUSAGE_THREAD).ru_minflt]
        for depth in range(400):
            call_often(depth)
            faults.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt)
        return max(after - before for before, after in itertools.pairwise(faults))

    roomy = Swap("any:function", hook=lambda call: None, frame_slots=SLOTS)
    assert Hooks(resource, {}).apply([roomy], worst)() < 20
    if worst() < 100:
        pytest.skip("this Python keeps a spare block of stack")
