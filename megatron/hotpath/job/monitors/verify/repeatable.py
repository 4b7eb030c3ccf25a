"""Turns on what makes a GPU give the same bits in every run.

This is less than Megatron's --deterministic-mode, which refuses several flags that real jobs use.
Here an operation with no deterministic kernel only warns.
"""

import os

import torch
import torch.utils.deterministic

_UNLESS_SET = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NCCL_ALGO": "Ring",
    "NCCL_EP_HT_EM_AG_SCAN_MODE": "1",
}
# Launch scripts often export Transformer Engine's default, which allows atomic additions.
_ALWAYS = {"NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0", "TORCHINDUCTOR_DETERMINISTIC": "1"}


def turn_on() -> None:
    for name, value in _UNLESS_SET.items():
        os.environ.setdefault(name, value)
    os.environ.update(_ALWAYS)
    if not torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(True, warn_only=True)
        # torch would fill each new tensor with NaN, which costs a kernel and can change a loss.
        torch.utils.deterministic.fill_uninitialized_memory = False
    torch.backends.cudnn.benchmark = False
