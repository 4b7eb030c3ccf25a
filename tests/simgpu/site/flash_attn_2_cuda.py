"""Replace flash-attn's kernels, which would take hours to build and could not run.

These functions allocate what the real kernels allocate, which never includes the matrix of scores.
flash-attn's own Python code calls them.
"""

import functools

import torch
from simulated import values
from simulated.cpu_forms import floats
from torch.nn.functional import scaled_dot_product_attention


def _attend(seed, dropout, scale, causal, *qkv):
    """Compute attention. `seed` gives the backward pass the same dropout as the forward pass."""
    q, k, v = (tensor.transpose(1, 2) for tensor in floats(qkv))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(int(seed[0]) if dropout else 0)
        out = scaled_dot_product_attention(
            q, k, v, None, dropout, causal, scale=scale, enable_gqa=True
        )
    return out.transpose(1, 2)


def fwd(q, k, v, out, alibi, dropout, scale, causal, left, right, softcap, *rest):
    batch, length, heads, _ = q.shape
    out = torch.empty_like(q)
    log_sums = q.new_empty((batch, heads, length), dtype=torch.float32)
    seed = q.new_empty(2, dtype=torch.int64)
    if dropout:
        seed.random_()

    def compute(out, seed, *qkv):
        if alibi is not None or left >= 0 or right > 0 or softcap:
            raise NotImplementedError("the simulated GPU has values for plain attention only")
        out.copy_(_attend(seed, dropout, scale, causal, *qkv))

    values.kernel(compute, out, seed, q, k, v)
    return out, log_sums, q.new_empty(0), seed


def bwd(grad, q, k, v, out, log_sums, dq, dk, dv, alibi, dropout, scale, causal, *rest):
    row_sums = torch.empty_like(log_sums)
    # The real kernel holds these during the call: dq in float32, and dk and dv for each query head.
    scratch = [torch.empty_like(q, dtype=torch.float32)]
    scratch += [torch.empty_like(q), torch.empty_like(q)] if k.shape != q.shape else []

    def compute(targets, grad, seed, *qkv):
        forward = functools.partial(_attend, seed, dropout, scale, causal)
        values.write_gradients(targets, forward, qkv, grad)

    values.kernel(compute, (dq, dk, dv), grad, rest[-1], q, k, v)
    return dq, dk, dv, row_sums


def varlen_bwd(*args):  # Transformer Engine imports this name
    raise NotImplementedError("the simulated GPU has no attention over packed sequences")
