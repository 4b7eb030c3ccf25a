from megatron.hotpath.engine import Patch

PATCH = Patch(name="profiler", reason="Not written yet.", swaps=())
