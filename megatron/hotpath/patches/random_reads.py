from megatron.hotpath.engine import Patch

PATCH = Patch(name="random-reads", reason="Not written yet.", swaps=())
