"""Time a block of your own, here each MLP's forward pass.

    TRAIN_SCRIPT=examples/time_your_block.py examples/train_cpu.sh

"my-mlp" then appears in the log's table of timers, in TensorBoard, and as an NVTX range and a
profiler label. In code that you can edit, the `with` line is all that you need.
"""

import runpy
from typing import Any

from megatron.core.transformer.mlp import MLP

from megatron import hotpath

forward = MLP.forward


def timed_forward(*args: Any, **kwargs: Any) -> Any:
    with hotpath.region("my-mlp"):
        return forward(*args, **kwargs)


MLP.forward = timed_forward

if __name__ == "__main__":
    runpy.run_module("megatron.hotpath.gpt", run_name="__main__")
