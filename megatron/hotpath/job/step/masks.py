"""Causal attention masks, made once on the device and shared."""

import torch

from megatron.hotpath.job.step import late

_MOST_KEPT = 8  # none is ever dropped for another, since a CUDA graph may be reading it

_kept: dict[tuple[int, ...], tuple[torch.Tensor, int]] = {}  # with its version when made


def causal(shape: tuple[int, ...]) -> torch.Tensor:
    """True where a token may not look, over the last two dimensions."""
    if (found := _kept.get(shape)) and found[0]._version == found[1]:
        return found[0]
    with torch.inference_mode(False):  # or training could not use what an evaluation made
        mask = torch.ones(shape, dtype=torch.bool, device=late.device()).triu_(1)
    capturing = mask.is_cuda and torch.cuda.is_current_stream_capturing()  # so it has no values yet
    if not capturing and (found or len(_kept) < _MOST_KEPT):
        _kept[shape] = mask, mask._version
    return mask


def is_causal(mask: torch.Tensor) -> bool:
    """Whether it is a shared one that nobody has written to."""
    found = _kept.get(mask.shape)
    return found is not None and found[0] is mask and mask._version == found[1]
