"""Removes the `synchronize` after a pipeline's batched transfers.

Upstream waits for the whole device after each, against a race that `batch_isend_irecv` once had.
Its `batch_p2p_sync` setting turns that off, but has no flag. We turn it off for the length of each
call, so the config in a checkpoint is unchanged. The stream still waits for every transfer.

docs/patches.md has the evidence that this is safe, and why it is opt-in all the same.
"""

from typing import Any

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import ITSELF, Patch, Swap
from megatron.hotpath.job.patches.waits import samples_seen


def _replace(original: Function) -> Function:
    def _communicate(self: Any, *args: Any, **kwargs: Any) -> Any:
        config = self.config
        before, config.batch_p2p_sync = config.batch_p2p_sync, False
        try:
            return original(self, *args, **kwargs)
        finally:
            config.batch_p2p_sync = before

    return _communicate


_samples = samples_seen.Cache(pipelined=True)

PATCH = Patch(
    name="pipeline-waits",
    reason="A pipeline waits for the GPU after every transfer, and to count a step's samples.",
    swaps=(
        Swap(
            "megatron.core.pipeline_parallel.p2p_communication:P2PCommunicator._communicate",
            _replace,
            stands_for=(ITSELF,),
        ),
        _samples.swap(),
    ),
    opt_in=True,
    fixed_once_training=True,
    on_install=_samples.clear,
)
