from megatron.hotpath.engine import Patch

PATCH = Patch(name="timers", reason="Not written yet.", swaps=())
