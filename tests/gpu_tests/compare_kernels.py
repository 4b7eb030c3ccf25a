"""Compare fused kernels with plain torch on the CPU, forward and backward, on two ranks."""

import functools
import itertools
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from megatron.core.fusions import fused_bias_swiglu
from transformer_engine.pytorch.attention.rope import apply_rotary_pos_emb

ENDS = [0, 8, 12, 32]
TOKENS, HEADS, GROUPS, WIDTH = ENDS[-1], 4, 2, 16
SPANS = [slice(*pair) for pair in itertools.pairwise(ENDS)]


def compare(name, fused, plain, *shapes, rows=slice(None)):
    """Give `plain` whole tensors, and `fused` only their `rows`."""
    whole = [torch.randn(shape).bfloat16().float().requires_grad_() for shape in shapes]
    ours = [tensor.detach()[rows].bfloat16().cuda().requires_grad_() for tensor in whole]
    expected, actual = plain(*whole), fused(*ours)
    gradient = torch.randn_like(expected).bfloat16()
    expected.backward(gradient.float())
    actual.backward(gradient[rows].cuda())
    pairs = [(actual, expected), *((a.grad, b.grad) for a, b in zip(ours, whole, strict=True))]
    for got, wanted in pairs:
        torch.testing.assert_close(got.float().cpu(), wanted[rows], atol=0.04, rtol=0.02)
    print(name, "agrees", flush=True)


def swiglu(x, weights=1):
    gate, linear = x.chunk(2, -1)
    return gate * gate.sigmoid() * linear * weights


def attention(*qkv):
    """Return causal attention within one sequence."""
    heads_first = (tensor.transpose(0, 1) for tensor in qkv)
    out = F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    return out.transpose(0, 1).flatten(1)


def rope(angles, x):
    pairs = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles[: len(x), None])
    return torch.cat([pairs.real, pairs.imag], -1)


def each_sequence(function):
    return lambda *tensors: torch.cat([function(*(t[span] for t in tensors)) for span in SPANS])


def share_of(rank, spans):
    """Return the rows that one of two context-parallel ranks holds: two quarters of each span."""
    quarters = [torch.arange(TOKENS)[span].chunk(4) for span in spans]
    return torch.cat([parts[index] for parts in quarters for index in (rank, 3 - rank)])


def compare_swiglu():
    for width in (32, 1536):  # short and long rows have their own kernels
        fused = functools.partial(fused_bias_swiglu.bias_swiglu_impl, bias=None)
        compare("SwiGLU", fused, swiglu, (6, 2 * width))
    weighted = fused_bias_swiglu.weighted_bias_swiglu_impl
    compare("weighted SwiGLU", lambda x, w: weighted(x, None, w), swiglu, (6, 64), (6, 1))


def compare_attention_and_rope(ranks):
    """Compare on one rank, or with the sequences split over two."""
    rank, ends = dist.get_rank() % ranks, torch.tensor(ENDS, dtype=torch.int32).cuda()
    rows = share_of(rank, SPANS) if ranks > 1 else slice(None)
    if ranks > 1:
        assert tex.thd_get_partitioned_indices(ends, TOKENS, 2, rank).tolist() == rows.tolist()
    shapes = [(TOKENS, heads, WIDTH) for heads in (HEADS, GROUPS, GROUPS)]

    layer = te.DotProductAttention(HEADS, WIDTH, num_gqa_groups=GROUPS)
    if ranks > 1:
        layer.set_context_parallel_group(dist.group.WORLD, [0, 1], torch.cuda.Stream())
    options = {"qkv_format": "thd", "attn_mask_type": "padding_causal"}
    options |= {"cu_seqlens_q": ends, "cu_seqlens_kv": ends}
    options |= {"max_seqlen_q": 20, "max_seqlen_kv": 20}
    packed = functools.partial(layer, **options)
    compare("packed attention", packed, each_sequence(attention), *shapes, rows=rows)

    def unpacked(*qkv):
        return layer(*(tensor[:, None] for tensor in qkv))[:, 0]

    of_one = share_of(rank, [slice(None)]) if ranks > 1 else rows
    compare("attention", unpacked, attention, *shapes, rows=of_one)

    angles = torch.randn(20, WIDTH // 2)
    table = angles.repeat(1, 2)[:, None, None].cuda()
    options = {"tensor_format": "thd", "cu_seqlens": ends, "cp_size": ranks, "cp_rank": rank}
    fused = functools.partial(apply_rotary_pos_emb, freqs=table, fused=True, **options)
    plain = each_sequence(functools.partial(rope, angles))
    compare("packed RoPE", fused, plain, shapes[0], rows=rows)


torch.manual_seed(0)
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
compare_swiglu()
compare_attention_and_rope(ranks=1)
compare_attention_and_rope(ranks=2)
dist.destroy_process_group()
