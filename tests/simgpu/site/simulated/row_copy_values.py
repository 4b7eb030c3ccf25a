"""Compute the result of Megatron's Triton kernel for strided rows, which Core 0.21's MLA uses."""

import torch

from simulated import library, values


def install(module):
    launch = module._RowContiguous.forward

    def forward(context, rows, *layout):
        with values.computed_here():
            out = launch(context, rows, *layout)
        values.compute(torch.Tensor.copy_, out, rows)
        return out

    if library.has_values.value:  # without values, a benchmark may be timing these calls
        module._RowContiguous.forward = staticmethod(forward)
