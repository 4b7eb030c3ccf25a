from megatron.hotpath.engine import Patch

PATCH = Patch(name="late-logging", reason="Not written yet.", swaps=())
