"""Names the training device, and puts small values on it without a wait."""

import torch

# The training device on a machine with no GPU. It equals "cpu" but is another object than a
# program's own "cpu", so the audit can tell which tensors would be on a GPU.
CPU_AS_DEVICE = "".join(("c", "pu"))


def training_device() -> str:
    return "cuda" if torch.cuda.is_available() else CPU_AS_DEVICE


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured, in which nothing may be read."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def device_scalar(value: float, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor of one element. It is a fill, since `torch.tensor([value])` would wait."""
    return torch.full((1,), value, dtype=dtype, device=training_device())
