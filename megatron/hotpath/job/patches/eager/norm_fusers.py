"""Keeps the fuser of each of Transformer Engine's stand-alone norms.

A norm that is not fused into a linear layer, as before latent attention or experts, is an operation
in a pipeline of one. Transformer Engine builds that pipeline and searches it for fusions on every
call. We build it once, as its own `Sequential` does, and again if a parameter is replaced.
"""

import operator
from typing import Any

from torch.compiler import is_compiling

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import ITSELF, Patch, Swap

_OPS = "transformer_engine.pytorch.ops"
# A new fuser resets an operation's quantizers, and these two have none.
_NORMS = {f"{_OPS}.basic.layer_norm", f"{_OPS}.basic.rmsnorm"}


def _replace(original: Function) -> Function:
    def forward(self: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or args or kwargs or self.op_forward.__module__ not in _NORMS:
            return original(self, input, *args, **kwargs)
        owners = self, *self._parameters.values()  # a shallow copy of a norm is another owner
        built_for, fuser = vars(self).get("_hotpath_fuser", ((), None))
        if len(built_for) != len(owners) or not all(map(operator.is_, built_for, owners)):
            from transformer_engine.pytorch.ops.fuser import OperationFuser

            fuser = OperationFuser([self])
            self._hotpath_fuser = owners, fuser
        return fuser(input)

    return forward


PATCH = Patch(
    name="norm-fusers",
    reason="Transformer Engine builds a pipeline of one operation for every call of a norm.",
    swaps=(
        Swap(
            f"{_OPS}.op:BasicOperation.forward",
            _replace,
            needs=("BasicOperation.pre_first_fuser_forward",),  # older fusers are for one recipe
            parameters=("input",),
            optional=True,
            stands_for=(ITSELF,),
        ),
    ),
)
