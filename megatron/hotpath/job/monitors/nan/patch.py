"""The `nan-origin` patch."""

from megatron.hotpath.engine import Patch

PATCH = Patch(name="nan-origin", reason="Finds the module in which a NaN was born.", swaps=())
