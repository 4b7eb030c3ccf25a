from megatron.hotpath.engine import Patch

PATCH = Patch(name="step-tail", reason="Not written yet.", swaps=())
