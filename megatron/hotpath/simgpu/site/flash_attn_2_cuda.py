"""Replace flash-attn's kernels, which would take hours to build and could not run.

These functions allocate what the real kernels allocate, which never includes the matrix of scores.
flash-attn's own Python code calls them.

As in the real kernels, the backward pass starts from the given output and log-sums. Context
parallelism relies on that: it passes those of the whole sequence with one part of the keys.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from simulated import values


class _Options(NamedTuple):
    dropout: float
    scale: float
    causal: bool
    is_plain: bool


def _options(
    alibi: Any,
    dropout: float,
    scale: Any,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    *absent: Any,
) -> _Options:
    extras = any(item is not None for item in (alibi, *absent))
    return _Options(dropout, scale, causal, not (extras or left >= 0 or right > 0 or softcap))


def _sequences(
    bounds: Any, by_query: Any, by_key: Any, log_sums: Tensor
) -> Iterator[tuple[Tensor, ...]]:
    """Yield each sequence's part of the tensors, with the heads first.

    `bounds` holds the cumulative lengths of the queries and of the keys, if they are packed.
    """
    places: list[tuple[Any, Any, Any]]
    if bounds is None:
        places = [(row, row, row) for row in range(len(log_sums))]
    else:
        spans = ([slice(*pair) for pair in itertools.pairwise(ends.tolist())] for ends in bounds)
        places = [(q, k, (..., q)) for q, k in zip(*spans, strict=True)]
    for q, k, sums in places:
        parts = [tensor[q] for tensor in by_query] + [tensor[k] for tensor in by_key]
        yield *(part.transpose(0, 1) for part in parts), log_sums[sums]


def _for_each_query_head(q: Tensor, *tensors: Any) -> list[Tensor]:
    return [tensor.float().repeat_interleave(len(q) // len(tensor), 0) for tensor in tensors]


def _scores(options: _Options, generator: Any, q: Tensor, k: Tensor) -> tuple[Tensor, Any]:
    """Return the masked scores, and the factor by which dropout multiplies each one's share."""
    if not options.is_plain:
        raise NotImplementedError("the simulated GPU has values for plain attention only")
    scores = q.float() @ k.mT * options.scale
    if options.causal:  # the last query sees the last key
        queries, keys = scores.shape[1:]
        scores += torch.full((queries, keys), -torch.inf).triu(1 + keys - queries)
    if not options.dropout:
        return scores, 1
    kept = torch.rand(scores.shape, generator=generator) >= options.dropout
    return scores, kept / (1 - options.dropout)


def _generator(options: _Options, seed: Any) -> torch.Generator | None:
    """Return a generator that gives the backward pass the same dropout as the forward pass."""
    return torch.Generator().manual_seed(int(seed[0])) if options.dropout else None


def _forward(
    options: _Options, bounds: Any, q: Tensor, k: Tensor, v: Tensor, sums_shape: Any
) -> tuple[Tensor, ...]:
    out = torch.empty_like(q)
    log_sums = q.new_empty(sums_shape, dtype=torch.float32)
    seed = q.new_empty(2, dtype=torch.int64)
    if options.dropout:
        seed.random_()

    def compute(seed: Any, *tensors: Any) -> None:
        generator = _generator(options, seed)
        for q, out, k, v, log_sums in _sequences(*tensors):
            k, v = _for_each_query_head(q, k, v)
            scores, kept = _scores(options, generator, q, k)
            log_sums.copy_(scores.logsumexp(-1))
            out.copy_((scores.softmax(-1) * kept) @ v)

    values.kernel(compute, seed, bounds, (q, out), (k, v), log_sums)
    return out, log_sums, q.new_empty(0), seed


def _backward(
    options: _Options,
    bounds: Any,
    seed: Any,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sums: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
) -> tuple[Tensor, ...]:
    row_sums = torch.empty_like(log_sums)
    # The real kernel holds these during the call: dq in float32, and dk and dv for each query head.
    scratch = [torch.empty_like(q, dtype=torch.float32)]
    scratch += [torch.empty_like(q), torch.empty_like(q)] if k.shape != q.shape else []

    def compute(seed: Any, *tensors: Any) -> None:
        generator = _generator(options, seed)
        for grad, q, out, dq, k, v, dk, dv, log_sums in _sequences(*tensors):
            grad, q, k, v = _for_each_query_head(q, grad, q, k, v)
            scores, kept = _scores(options, generator, q, k)
            shares = (scores - log_sums[..., None]).exp()
            of_scores = shares * (grad @ v.mT * kept - (grad * out).sum(-1, keepdim=True))
            of_scores *= options.scale
            dq.copy_(of_scores @ k)
            for target, by_head in ((dk, of_scores.mT @ q), (dv, (shares * kept).mT @ grad)):
                target.copy_(by_head.unflatten(0, (len(target), -1)).sum(1))

    values.kernel(compute, seed, bounds, (grad, q, out, dq), (k, v, dk, dv), log_sums)
    return dq, dk, dv, row_sums


def fwd(q: Tensor, k: Tensor, v: Tensor, out: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    batch, length, heads, _ = q.shape
    return _forward(_options(*rest[:7]), None, q, k, v, (batch, heads, length))


def bwd(*args: Any) -> tuple[Tensor, ...]:
    return _backward(_options(*args[9:16]), None, args[-1], *args[:9])


def varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    q_ends: Tensor,
    k_ends: Tensor,
    used: Any,
    left_padding: Any,
    pages: Any,
    alibi: Any,
    *rest: Any,
) -> tuple[Tensor, ...]:
    _, _, dropout, scale, _, *mask = rest[:9]
    options = _options(alibi, dropout, scale, *mask, used, left_padding, pages)
    return _forward(options, (q_ends, k_ends), q, k, v, (q.shape[1], len(q)))


def varlen_bwd(*args: Any) -> tuple[Tensor, ...]:
    alibi, _, _, dropout, scale, _, *mask = args[11:21]
    return _backward(_options(alibi, dropout, scale, *mask), args[9:11], args[-1], *args[:9])
