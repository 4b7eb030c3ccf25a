from megatron.hotpath.engine import Patch

PATCH = Patch(name="step-record", reason="Not written yet.", swaps=())
