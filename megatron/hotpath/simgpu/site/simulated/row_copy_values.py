"""Compute the result of Megatron's Triton kernel for strided rows, which Core 0.21's MLA uses."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from simulated import library, values


def install(module: ModuleType) -> None:
    launch = module._RowContiguous.forward

    def forward(context: Any, rows: Tensor, *layout: Any) -> Any:
        with values.computed_here():
            out = launch(context, rows, *layout)
        values.compute(torch.Tensor.copy_, out, rows)
        return out

    if library.has_values.value:  # without values, a benchmark may be timing these calls
        module._RowContiguous.forward = staticmethod(forward)
