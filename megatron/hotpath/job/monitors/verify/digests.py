"""Hashes a rank's weights, and its optimizer's main parameters and state.

Call it after the loop has ended: Megatron has then finished any overlapped parameter gather.
"""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_PIECE_BYTES = 64 << 20  # copied to the host at a time


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a DTensor, and the values that an fp8 tensor stands for."""
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    is_quantized = type(tensor).dequantize is not torch.Tensor.dequantize
    return tensor.dequantize() if is_quantized else tensor.detach()


@torch.no_grad()
def _digest(tensors: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in map(_plain, tensors):
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        # FSDP frees a parameter's storage between uses. The optimizer holds its shard.
        if tensor.numel() and not tensor.is_meta and tensor.untyped_storage().nbytes():
            for piece in tensor.contiguous().view(-1).view(torch.uint8).split(_PIECE_BYTES):
                digest.update(piece.cpu().numpy())
    return digest.hexdigest()


def _weights(chunks: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Yield the parameters, and the buffers that a checkpoint holds, such as an expert bias."""
    for chunk in chunks:
        yield from chunk.parameters()
        for module in chunk.modules():
            buffers = module.named_buffers(recurse=False)
            yield from (b for name, b in buffers if name not in module._non_persistent_buffers_set)


def _optimizer_tensors(optimizer: Any) -> Iterator[torch.Tensor]:
    if members := getattr(optimizer, "chained_optimizers", None):
        for member in members:
            yield from _optimizer_tensors(member)
    elif (inner := getattr(optimizer, "__dict__", {}).get("optimizer")) is not None:
        for parameter in (each for group in inner.param_groups for each in group["params"]):
            yield parameter
            state = inner.state.get(parameter, {})
            yield from (state[name] for name in sorted(state) if torch.is_tensor(state[name]))


def of(chunks: Iterable[Any], optimizer: Any) -> dict[str, str]:
    return {
        "weights": _digest(_weights(chunks)),
        "optimizer state": _digest(_optimizer_tensors(optimizer)),
    }
