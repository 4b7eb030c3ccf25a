"""Compute the results of Transformer Engine's kernels, which bypass torch's dispatcher.

Each `@_kernel` has the name of a function of Transformer Engine's extension, which runs first. Ours
then gets CPU views of its result and arguments, and writes what the real kernel would have written.
"""

import functools
import itertools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from simulated import cpu_forms, library, ngc, values

_KERNELS = {}
_FP8 = {"kFloat8E4M3": torch.float8_e4m3fn, "kFloat8E5M2": torch.float8_e5m2}


def install(common: Any) -> None:
    load = common.load_framework_extension

    def load_extension(framework: str) -> None:
        load(framework)
        extension: Any = sys.modules["transformer_engine_torch"]
        none = extension.NVTE_Fused_Attn_Backend.NVTE_No_Backend
        extension.get_fused_attn_backend = lambda *args: (none, "the simulated GPU has no cuDNN")
        if ngc.is_wanted():
            ngc.add_cudnn_attention(extension)
        # A test may turn values on later. A benchmark never does, and may be timing these calls.
        if library.has_values.value or "_pytest" in sys.modules:
            for name, ours in _KERNELS.items():
                setattr(extension, name, _followed_by(ours, getattr(extension, name)))
            extension.multi_tensor_scale = _Compiled(extension.multi_tensor_scale)

    common.load_framework_extension = load_extension


class _Compiled(functools.partial):
    """Passes for a compiled function, since `grad-norm` takes any other for a user's own."""

    __class__ = types.BuiltinFunctionType  # type: ignore[assignment]


def _followed_by(ours: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with values.computed_here():
            result = real(*args, **kwargs)
        if library.has_values.value:
            values.compute(functools.partial(ours, **kwargs), *_unpacked([result, *args]))
        return result

    return kernel


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    _KERNELS[function.__name__] = function
    return function


def _unpacked(item: Any) -> Any:
    """Return `item` with each fp8 tensor or quantizer replaced by a dict of its parts."""
    kind = type(item).__name__
    if isinstance(item, list | tuple):
        return [_unpacked(part) for part in item]
    if kind in ("Float8Tensor", "Float8TensorStorage"):
        parts = {name: getattr(item, f"_{name}") for name in ("data", "transpose", "scale_inv")}
        return parts | {"type": _FP8[item._fp8_dtype.name]}
    if kind == "Float8Quantizer":
        return {"scale": item.scale, "amax": item.amax}
    if kind == "Float8CurrentScalingQuantizer":
        return {}
    if kind.endswith("Quantizer"):
        raise NotImplementedError(f"the simulated GPU has no values for {kind}")
    return item


def _load(tensor: Any) -> Tensor:
    """Return a tensor's values in float32. An fp8 tensor may hold only its transpose."""
    if not isinstance(tensor, dict):
        return tensor.float()
    data = tensor["transpose"].movedim(0, -1) if tensor["data"] is None else tensor["data"]
    return data.view(tensor["type"]).float() * tensor["scale_inv"]


def _store(target: Any, value: Any, quantizer: Any = None) -> None:
    if not isinstance(target, dict):
        target.copy_(value.reshape(target.shape))
        return
    largest, limit = value.abs().max().float(), torch.finfo(target["type"]).max
    if quantizer:  # delayed scaling: by an earlier step's largest value
        scale = quantizer["scale"]
        quantizer["amax"].copy_(torch.maximum(quantizer["amax"], largest))
    else:
        scale = torch.where(largest > 0, limit / largest, 1.0)
    data = (value.float() * scale).clamp(-limit, limit).to(target["type"]).view(torch.uint8)
    target["scale_inv"].copy_(1 / scale)
    if target["data"] is not None:
        _store(target["data"], data)
    if target["transpose"] is not None:
        _store(target["transpose"], data.movedim(-1, 0))


@_kernel
def quantize(out: Any, tensor: Any, quantizer: Any, output: Any = None, skip: Any = None) -> None:
    if skip is None or not skip.item():
        _store(out, tensor, quantizer)


@_kernel
def bgrad_quantize(result: Any, gradient: Tensor, quantizer: Any) -> None:
    _store(result[0], gradient.float().flatten(0, -2).sum(0))
    _store(result[1], gradient, quantizer)


@_kernel
def fp8_transpose(result: Any, data: Any, kind: Any, out: Any = None) -> None:
    _store(result, data.movedim(-1, 0))


@_kernel
def fused_amax_and_scale_update_after_reduction(
    _: Any,
    largest: Tensor,
    histories: list[Tensor],
    scales: list[Tensor],
    how: str,
    kind: Any,
    margin: int,
) -> None:
    limit = torch.finfo(_FP8[kind.name]).max / 2**margin
    latest = largest.split([history.shape[1] for history in histories])
    for history, scale, row in zip(histories, scales, latest, strict=True):
        history[0] = row
        amax = history.amax(0) if how == "max" else row
        scale.copy_(torch.where((amax > 0) & amax.isfinite(), limit / amax, scale))
        history.copy_(history.roll(-1, 0))
        history[0] = 0


@_kernel
def generic_gemm(
    result: Any,
    a: Any,
    flip_a: bool,
    b: Any,
    flip_b: bool,
    out: Any,
    quantizer: Any,
    kind: Any,
    bias: Tensor,
    *rest: Any,
    **options: Any,
) -> None:
    """Compute b @ a: the operands are swapped because cuBLAS is column-major."""
    _, gelu, _, backward, _, _, accumulate, _ = rest
    assert not gelu and options["comm_overlap"] is None and options["alpha"] == 1, "not simulated"
    a, b = _load(a).flatten(0, -2), _load(b).flatten(0, -2)
    product = (b.T if flip_b else b) @ (a.T if flip_a else a)
    if bias is not None and backward:
        _store(result[1], b.sum(0))
    elif bias is not None:
        product += bias
    if accumulate:
        product += _load(result[0]).reshape(product.shape)
    _store(result[0], product, quantizer)


@_kernel
def te_general_grouped_gemm(
    _: Any,
    many_a: list[Tensor],
    flip_a: bool,
    many_b: list[Tensor],
    flip_b: bool,
    outs: list[Tensor],
    kind: Any,
    rows: Any,
    biases: list[Tensor],
    *rest: Any,
) -> None:
    _, single_output, gelu, _, _, _, accumulate, *_ = rest
    assert not any(tensor.numel() for tensor in (*biases, *gelu)), "not simulated"
    outs = outs[0].flatten(0, -2).split(rows) if single_output else outs
    for a, b, out in zip(map(_load, many_a), map(_load, many_b), outs, strict=True):
        product = (b.T if flip_b else b) @ (a.T if flip_a else a)
        _store(out, product + _load(out) if accumulate else product)


@_kernel
def layernorm_fwd(
    result: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    out: Any,
    quantizer: Any,
    kind: Any,
    margin: int,
    centred: bool,
) -> None:
    x, weight, bias = cpu_forms.floats([x, weight, bias])
    y, mean, scale = torch.native_layer_norm(x, weight.shape, weight + centred, bias, eps)
    for target, value in zip(result, (y, mean, scale), strict=True):
        _store(target, value, quantizer)


@_kernel
def layernorm_bwd(
    result: Any,
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    scale: Any,
    weight: Tensor,
    margin: int,
    centred: bool,
) -> None:
    gradients = torch.ops.aten.native_layer_norm_backward(
        *(gradient.float().reshape(x.shape), x.float(), weight.shape, mean, scale),
        *(weight.float() + centred, torch.zeros(weight.shape), [True] * 3),
    )
    for target, value in zip(result, gradients, strict=True):
        _store(target, value)


@_kernel
def rmsnorm_fwd(
    result: Any,
    x: Tensor,
    weight: Tensor,
    eps: float,
    out: Any,
    quantizer: Any,
    kind: Any,
    margin: int,
    centred: bool,
) -> None:
    y, scale = cpu_forms.rms_norm(x.float(), None, weight.float() + centred, eps)
    _store(result[0], y, quantizer)
    _store(result[2], scale)


@_kernel
def rmsnorm_bwd(
    result: Any, gradient: Tensor, x: Tensor, scale: Any, weight: Tensor, margin: int, centred: bool
) -> None:
    gradient, x = gradient.float().flatten(0, -2), x.float().flatten(0, -2)
    gradients = cpu_forms.rms_norm_backward(
        gradient, x, None, scale[:, None], weight.float() + centred
    )
    for target, value in zip(result, gradients, strict=True):
        _store(target, value)


@_kernel
def scaled_masked_softmax_forward(out: Any, scores: Tensor, mask: Tensor, scale: Any) -> None:
    _store(out, F.softmax((scores.float() * scale).masked_fill(mask.bool(), -torch.inf), -1))


@_kernel
def scaled_masked_softmax_backward(out: Any, gradient: Tensor, shares: Tensor, scale: Any) -> None:
    weighted = gradient.float() * shares
    _store(out, (weighted - shares * weighted.sum(-1, keepdim=True)) * scale)


def _context_share(ends: Tensor, ranks: int, rank: int) -> list[Tensor]:
    """Return, for each packed sequence, the positions in it that a context-parallel rank holds."""
    positions = [torch.arange(length) for length in ends.diff().tolist()]
    if ranks == 1:
        return positions
    chunks = [rank, 2 * ranks - 1 - rank]
    return [each.view(2 * ranks, len(each) // (2 * ranks))[chunks].flatten() for each in positions]


def _half(ends: Tensor, which: int) -> Tensor:
    """Return the indices of the first (0) or second (1) half of each packed sequence."""
    spans = itertools.pairwise(ends.tolist())
    return torch.cat([torch.arange(*span).tensor_split(2)[which] for span in spans])


@_kernel
def thd_get_partitioned_indices(out: Any, ends: Tensor, tokens: Any, ranks: int, rank: int) -> None:
    shares = zip(ends, _context_share(ends, ranks, rank), strict=False)
    _store(out, torch.cat([start + positions for start, positions in shares]))


@_kernel
def thd_read_half_tensor(out: Any, tensor: Any, ends: Tensor, which: int) -> None:
    _store(out, tensor.index_select(-3, _half(ends, which)))


@_kernel
def thd_read_second_half_lse(
    out: Any, log_sums: Tensor, ends: Tensor, packed: bool, length: int
) -> None:
    assert packed, "not simulated"
    _store(out, log_sums[:, _half(ends, 1)])


@_kernel
def thd_second_half_lse_correction(
    _: Any, log_sums: Tensor, of_step: Tensor, ends: Tensor, packed: bool
) -> None:
    assert packed, "not simulated"
    rows = _half(ends, 1)
    log_sums[:, rows] = log_sums[:, rows].logaddexp(of_step)


@_kernel
def thd_out_correction(
    _: Any,
    out: Any,
    of_step: Tensor,
    old_sums: Tensor,
    sums: Tensor,
    step_sums: Tensor,
    ends: Tensor,
    second_half: bool,
    packed: bool,
) -> None:
    assert packed, "not simulated"
    rows = _half(ends, 1) if second_half else slice(None)
    old, new = (
        (part - sums[:, rows]).exp().T[..., None] for part in (old_sums[:, rows], step_sums)
    )
    out[rows] = (out[rows] * old + of_step * new).to(out.dtype)


@_kernel
def thd_grad_correction(
    _: Any, gradient: Tensor, of_step: Tensor, ends: Tensor, *actions: Any
) -> None:
    for which, action in enumerate(actions):
        place = ..., _half(ends, which), slice(None), slice(None)
        if action == "zero":
            gradient[place] = 0
        elif action != "none":
            new = of_step[place] if of_step.shape == gradient.shape else of_step
            gradient[place] = {"add": gradient[place] + new, "copy": new}[action]


def _rotated(
    x: Tensor,
    angles: Tensor,
    starts: Any,
    layout: Any,
    interleaved: bool,
    ends: Tensor,
    context_ranks: int,
    context_rank: int,
) -> Tensor:
    assert starts is None and not interleaved and x.shape[-1] == angles.shape[-1], "not simulated"
    if layout.name == "NVTE_THD":
        angles = angles[torch.cat(_context_share(ends, context_ranks, context_rank)), 0]
    else:
        assert layout.name == "NVTE_SBHD" and context_ranks == 1, "not simulated"
    angles, (first, second) = angles[: len(x)], x.float().chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


@_kernel
def fused_rope_forward(out: Any, x: Tensor, angles: Tensor, *rest: Any) -> None:
    _store(out, _rotated(x, angles, *rest))


@_kernel
def fused_rope_backward(out: Any, gradient: Tensor, angles: Tensor, *rest: Any) -> None:
    _store(out, _rotated(gradient, -angles, *rest))


@_kernel
def multi_tensor_l2norm(
    result: Any, chunk: int, overflow: Tensor, lists: list[list[Tensor]], per_tensor: bool
) -> None:
    norms = torch.stack([tensor.float().norm() for tensor in lists[0]])
    _store(result[0], norms.norm())
    if per_tensor:
        _store(result[1], norms)


@_kernel
def multi_tensor_scale(
    _: Any, chunk: int, overflow: Tensor, lists: list[list[Tensor]], factor: float
) -> None:
    for source, target in zip(*lists, strict=True):
        overflow |= ~source.isfinite().all()
        _store(target, source.float() * factor)


_KERNELS["multi_tensor_scale_tensor"] = multi_tensor_scale


@_kernel
def multi_tensor_adam(
    _: Any,
    chunk: int,
    skip: Any,
    lists: list[list[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: Any,
    adamw: bool,
    corrected: bool,
    decay: float,
) -> None:
    assert adamw and corrected and len(lists) == 4, "not simulated"
    step = float(step)
    for gradient, weight, mean, square in zip(*lists, strict=True):
        mean.lerp_(gradient.float(), 1 - beta1)
        square.lerp_(gradient.float().square(), 1 - beta2)
        update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        weight.sub_(lr * (update + decay * weight))


@_kernel
def multi_tensor_adam_capturable(
    _: Any, chunk: int, skip: Any, lists: list[list[Tensor]], *settings: Any
) -> None:
    *plain, unscale = settings
    if not skip.item():
        lists = [[gradient * unscale for gradient in lists[0]], *lists[1:]]
        multi_tensor_adam(None, chunk, skip, lists, *plain)
