"""No `synchronize` after a pipeline's batched transfers.

Upstream waits for the whole device after each, against a race that `batch_isend_irecv` once had.
Its `batch_p2p_sync` setting turns that off, but has no flag. We turn it off for the length of each
call, so the config in a checkpoint is unchanged. The stream still waits for every transfer.

docs/patches.md has the evidence that this is safe, and why it is opt-in all the same.
"""

import functools
from types import ModuleType
from typing import Any

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Patch, Swap


def _replace(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def _communicate(self: Any, *args: Any, **kwargs: Any) -> Any:
        config = self.config
        before, config.batch_p2p_sync = config.batch_p2p_sync, False
        try:
            return original(self, *args, **kwargs)
        finally:
            config.batch_p2p_sync = before

    return _communicate


PATCH = Patch(
    name="pipeline-waits",
    reason="A pipeline waits for the GPU after every transfer, and to count a step's samples.",
    swaps=(
        Swap(
            "megatron.core.pipeline_parallel.p2p_communication:P2PCommunicator._communicate",
            _replace,
        ),
    ),
    opt_in=True,
)
