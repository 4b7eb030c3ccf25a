"""`--hotpath-device cpu`: the real Megatron loop over gloo, on a machine without a GPU.

The parts of torch that Megatron expects to be CUDA get stand-ins, as do a few of Megatron's own
functions. A GPU run imports only this file, which must not import torch.
"""

import logging
import os
import sys
import warnings

from megatron.hotpath.engine import Patch
from megatron.hotpath.job.step import stacks

stacks.declare(__file__, stacks.Role.HIDDEN)

_GPU_LIBRARIES = (
    "transformer_engine",
    "apex",
    "amp_C",
    "flash_attn",
    "fused_weight_gradient_mlp_cuda",
    "scaled_masked_softmax_cuda",
)


def prepare() -> Patch:
    """Do what must come before Megatron's import, and return the rest as a patch."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron's fusions would need a C++ compiler
    # Megatron insists on this for tensor parallelism. It means nothing here.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    for name in _GPU_LIBRARIES:  # Megatron prefers their kernels wherever they can be imported
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    warnings.filterwarnings("ignore", message="'pin_memory' argument is set as true")
    logging.getLogger("torch.utils.cpp_extension").addFilter(
        lambda record: "No CUDA runtime" not in record.getMessage()
    )

    from megatron.hotpath.job.patches.cpu import device, flags, generators, tensors

    return Patch(
        name="cpu-device",
        reason="Megatron assumes CUDA everywhere; --hotpath-device cpu gives it stand-ins.",
        swaps=(*device.SWAPS, *tensors.SWAPS, *generators.SWAPS, flags.SWAP),
        asked_by=("--hotpath-device",),
        essential=True,
        after="megatron.core",  # by then torch's own modules have taken the real functions
    )
