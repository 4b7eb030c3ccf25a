from megatron.hotpath.engine import Patch

PATCH = Patch(name="audit", reason="Not written yet.", swaps=())
