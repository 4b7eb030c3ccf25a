"""pretrain_gpt.py whose layers take a set time. They sleep, so ranks need no core each.

A layer's forward pass takes LAYER_MS, and its backward twice that. SLOW is JSON: a list of
[rank, layer, first step, last step, factor], where null is any.
"""

import json
import os
import time

from megatron import hotpath
from megatron.hotpath.gpt import main
from tests.step_number import step

RANK, SECONDS = int(os.environ["RANK"]), float(os.environ["LAYER_MS"]) / 1000
SLOW = json.loads(os.environ.get("SLOW", "[]"))


def seconds(number):
    for rank, layer, first, last, factor in SLOW:
        if rank in (None, RANK) and layer in (None, number) and first <= step() <= last:
            return SECONDS * factor
    return SECONDS


def plant():
    from megatron.core.transformer.attention import SelfAttention

    def forward(self, *args, _original=SelfAttention.forward, **kwargs):
        time.sleep(length := seconds(self.layer_number))
        output, bias = _original(self, *args, **kwargs)
        if output.requires_grad:
            output = output.clone()  # so that the sleep is inside the module on the way back
            output.grad_fn.register_hook(lambda *_: time.sleep(2 * length))
        return output, bias

    SelfAttention.forward = forward


if __name__ == "__main__":
    hotpath.install()
    plant()
    main()
