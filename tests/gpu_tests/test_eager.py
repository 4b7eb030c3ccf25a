"""The patches that spare the host work and need a GPU, against the code that they stand in for."""

import copy
import itertools
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron.hotpath.job.patches.eager import flash_calls, norm_fusers, qkv_layout, rng_fork
from tests import jobs, venvs
from tests.gpu_tests import gpu


def draws(module, fork):
    """The generators' states after each draw, through nested forks and an error."""
    torch.manual_seed(1)
    tracker, seen = module.CudaRNGStatesTracker(), []
    tracker.add("one", 2), tracker.add("two", 3)

    def draw():
        torch.rand(1000, device="cuda")
        states = [torch.cuda.get_rng_state(), *tracker.get_states().values()]
        seen.append((tracker._current_state_name, [state.tolist() for state in states]))

    with fork(tracker, "one"):
        draw()
        with fork(tracker, "two"):
            draw()
        draw()
    draw()
    with pytest.raises(MemoryError), fork(tracker, "two"):
        draw()
        raise MemoryError
    with pytest.raises(Exception, match="three"), fork(tracker, "three"):
        pass
    draw()
    return seen


def test_a_fork_leaves_stocks_states(caplog):
    from megatron.core.tensor_parallel import random

    stock = random.CudaRNGStatesTracker.fork
    ours = rng_fork.PATCH.swaps[0].replace(stock, random)
    expected = draws(random, stock)
    assert draws(random, ours) == expected and not caplog.records
    assert expected[0] != expected[2]

    (tracker := random.CudaRNGStatesTracker()).add("one", 2)
    with ours(tracker, "one"):
        torch.rand(1)
    assert "The CPU's generator was used" in caplog.text


def layouts():
    def new(*shape):
        return torch.empty(shape, device="cuda")

    s, b, h, d = 6, 2, 4, 8
    yield new(s, b, h, d), new(s, b, h, d), new(s, b, h, d)
    yield new(3, s, b, h, d).unbind(0)
    yield new(s, b, 3, h, d).unbind(2)
    yield new(s, b, h, 3, d).unbind(3)
    yield [new(s, b, h, 3, d)[..., i, :] for i in range(3)]  # as the last, but in three storages
    yield new(s, b, h, d), *new(s, b, 2, h, d).unbind(2)
    yield new(s, b, h, d), new(s, b, h, d), new(s, b, h, 3, d)[..., 2, :]  # after RoPE


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_remembered_layout_is_transformer_engines_own():
    gpu.need("engine")
    from transformer_engine.pytorch.attention.dot_product_attention.utils import get_qkv_layout

    def verdicts(function):
        found = []
        for _, order in itertools.product(range(2), ("sbhd", "bshd")):
            for given in layouts():
                name, *rest = function(*given, qkv_format=order, inference_params=None)
                kept = [(new is old, new.stride()) for new, old in zip(rest, given, strict=False)]
                found.append((name, kept, rest[3:]))
        return found

    asked = []
    ours = qkv_layout.remembering(lambda *a, **k: asked.append(1) or get_qkv_layout(*a, **k))
    stock = verdicts(get_qkv_layout)
    assert verdicts(ours) == stock and len(asked) == len(stock) / 2
    assert len({name for name, *_ in stock}) == 8


@pytest.mark.parametrize("kind", ["RMSNorm", "LayerNorm"])
def test_a_norm_with_a_kept_fuser_gives_transformer_engines_bits(values, kind):
    gpu.need("engine")
    from transformer_engine import pytorch as engine
    from transformer_engine.pytorch.ops import fuser

    def passes(forward):
        """Results and gradients, as the mode, the recipe and the weight change between calls."""
        torch.manual_seed(0)
        norm, seen, pending = getattr(engine, kind)(32, device="cuda"), [], []

        def call(norm, needs_gradient=True):
            x = torch.randn(16, 32, device="cuda", requires_grad=needs_gradient)
            y = forward(norm, x)
            seen.append((y.tolist(), y.requires_grad))
            if y.requires_grad:
                pending.append((y, [norm.weight, x][: 1 + needs_gradient]))

        call(norm), call(norm, needs_gradient=False)
        for mode in (torch.no_grad(), torch.inference_mode(), engine.autocast()):
            with mode:
                call(norm)
            call(norm)
        norm.weight = torch.nn.Parameter(torch.randn(32, device="cuda"))
        call(norm), call(twin := copy.copy(norm))
        twin.eps = 1.0
        call(twin)
        for y, inputs in pending:
            seen.append([each.tolist() for each in torch.autograd.grad(y.square().sum(), inputs)])
        return seen

    stock = engine.ops.BasicOperation.forward
    with torch.autograd.set_multithreading_enabled(False):
        expected = passes(stock)
        with mock.patch.object(fuser, "OperationFuser", wraps=fuser.OperationFuser) as built:
            assert passes(norm_fusers.PATCH.swaps[0].replace(stock)) == expected
    assert built.call_count == 3


def test_flash_attn_gets_the_same_calls_and_a_watched_one_stays_an_operator():
    flash = pytest.importorskip("flash_attn.flash_attn_interface")
    q, k, v = (torch.zeros(2, 16, 4, 32, device="cuda").bfloat16().requires_grad_() for _ in "qkv")

    def kernel_calls():
        def described(each):
            return (each.shape, each.stride(), each.dtype) if torch.is_tensor(each) else each

        with mock.patch.object(flash, "flash_attn_gpu", wraps=flash.flash_attn_gpu) as kernels:
            out = flash.flash_attn_func(q, k, v, dropout_p=0.1, causal=True)
            results = out, *torch.autograd.grad(out, (q, k, v), torch.ones_like(out))
        calls = [(name, *map(described, args)) for name, args, _ in kernels.mock_calls]
        return calls, [described(result) for result in results]

    stock, operators, ours = kernel_calls(), mock.Mock(), {}
    for swap in flash_calls.PATCH.swaps:
        operator = getattr(flash, swap.qualname)
        operators.attach_mock(watched := mock.Mock(side_effect=operator), swap.qualname)
        watched._qualified_op_name = operator._qualified_op_name
        ours[swap.qualname] = swap.replace(watched, flash)
    with mock.patch.multiple(flash, **ours):
        assert kernel_calls() == stock and len(stock[0]) == 2 and not operators.mock_calls
        with FlopCounterMode(display=False):
            assert kernel_calls() == stock and len(operators.mock_calls) == 2


def test_compiled_fusions_give_stocks_bits_without_entering_dynamo(tmp_path):
    script = [Path(__file__).with_name("call_fusions.py")]
    stock, patched = (
        gpu.jobs.run(tmp_path / name, *flags, script=script, ranks=1, device="cuda").output
        for name, flags in (("stock", gpu.STOCK), ("patched", []))
    )
    results = [[line for line in out.splitlines() if "result" in line] for out in (stock, patched)]
    assert results[0] == results[1] and len(results[0]) >= 3
    assert "entered Dynamo 9 times" in stock and "entered Dynamo 3 times" in patched
    assert "sums, 2 entered Dynamo" in stock and "sums, 0 entered Dynamo" in patched


MASKS = """
import json, torch
from megatron import hotpath

hotpath.install()
from megatron.core.fusions.fused_softmax import get_default_causal_mask

graphs, masks = [torch.cuda.CUDAGraph() for _ in range(2)], [get_default_causal_mask(8)]
for graph in graphs:
    with torch.cuda.graph(graph):
        masks += [get_default_causal_mask(8) for _ in range(2)]
masks.append(get_default_causal_mask(8))
print(json.dumps([[id(other) for other in masks].index(id(mask)) for mask in masks]))
"""


def test_a_causal_mask_is_shared_within_a_graph_and_never_beyond_it():
    done = venvs.run(sys.executable, "-c", MASKS, env=jobs.environment("cuda"))
    can_tell = hasattr(torch.cuda.CUDAGraph, "get_currently_capturing_graph")
    assert json.loads(done.stdout.splitlines()[-1]) == (
        [0, 1, 1, 3, 3, 5] if can_tell else [*range(6)]
    )
