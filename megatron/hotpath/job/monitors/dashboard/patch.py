"""The `dashboard` patch."""

from megatron.hotpath.engine import Patch

PATCH = Patch(name="dashboard", reason="Adds our figures to TensorBoard and W&B.", swaps=())
