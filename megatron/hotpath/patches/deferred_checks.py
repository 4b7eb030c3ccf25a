from megatron.hotpath.engine import Patch

PATCH = Patch(name="deferred-checks", reason="Not written yet.", swaps=())
