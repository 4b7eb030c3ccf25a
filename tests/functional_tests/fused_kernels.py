"""Our pretrain_gpt.py, on the branch of Megatron's clipping that Apex or Transformer Engine takes.

Their kernels need a GPU, so plain torch stands in for those. LIBRARY is "apex" or "engine".
"""

import os

import torch
from megatron.core.optimizer import clip_grads

from megatron.hotpath import gpt


def norm(chunk_size, overflow, tensors, per_tensor):
    return torch.cat([tensor.flatten() for tensor in tensors[0]]).norm().reshape(1), None


if __name__ == "__main__":
    clip_grads.l2_norm_impl = norm
    if os.environ["LIBRARY"] == "engine":
        clip_grads.multi_tensor_scale_tensor_impl = clip_grads.multi_tensor_scale_impl
    gpt.main()
