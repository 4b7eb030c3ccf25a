from megatron.hotpath.engine import Patch

PATCH = Patch(name="grad-norm", reason="Not written yet.", swaps=())
