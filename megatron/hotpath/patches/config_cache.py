from megatron.hotpath.engine import Patch

PATCH = Patch(name="config-cache", reason="Not written yet.", swaps=())
