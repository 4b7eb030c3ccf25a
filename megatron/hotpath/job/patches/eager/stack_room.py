"""Makes room on Python's stack, so that a call inside a layer never maps memory.

CPython keeps frames in blocks of 16 KiB. A call that does not fit maps a new block, and unmaps it
on return. Megatron's layers run several blocks deep, so every call that happens to cross a boundary
costs two system calls and a page fault, in each layer and microbatch. Which calls do depends on
every frame above them, ours included.

CPython doubles a block until the frame that asked for it fits. So we give our wrapper of `train` a
frame of just over half a large block, and all of Megatron's frames fit in the other half.
"""

from megatron.hotpath.engine import Patch
from megatron.hotpath.job.loops import LOOPS

SLOTS = 2**15  # of 8 bytes. They are never written, so they take no memory

PATCH = Patch(
    name="stack-room",
    reason="Python maps and unmaps stack memory hundreds of times in a step.",
    swaps=[loop.swap("train", hook=lambda call: None, frame_slots=SLOTS) for loop in LOOPS],
)
