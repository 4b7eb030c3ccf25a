"""Warns of token ids beyond the vocabulary.

Under tensor parallelism each rank embeds the ids of its own range and gives zeros for the rest, so
an id that is in no range raises nothing. We look at each batch as the loader returns it, while it
is still on the host. Without tensor parallelism the embedding fails by itself, and we do not look.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from megatron.hotpath.base import console
from megatron.hotpath.job.loops import Loop
from megatron.hotpath.job.loops.phases import batch_observers
from megatron.hotpath.job.monitors.record import waits
from megatron.hotpath.job.step import phases, stacks

stacks.declare(__file__, stacks.Role.HOST_ONLY)

_INPUTS = ("tokens", "input_ids", "text")
_LABELS_EVERY = 17  # batches. Labels are nearly always the inputs, shifted by one
_as_array, _greatest = torch.Tensor.numpy, np.maximum.reduce


class _Checker:
    def __init__(self, vocabulary: int) -> None:
        self._vocabulary, self._batches = vocabulary, 0

    def check(self, batch: Any) -> None:
        try:
            keys = _INPUTS if self._batches % _LABELS_EVERY else (*_INPUTS, "labels")
            self._batches += 1
            for key in keys:
                if key in batch and (ids := batch[key]).is_cpu:
                    ids = _as_array(ids)
                    if _greatest(ids, None) >= self._vocabulary and self._warn(ids, batch):
                        return self.stop()
        except Exception:  # the script's batches have a form that we do not know
            self.stop()

    def stop(self) -> None:
        if self.check in batch_observers:
            batch_observers.remove(self.check)

    def _warn(self, ids: Any, batch: Mapping[str, Any]) -> bool:
        """Warn of the ids beyond the vocabulary, and return True, unless they are all padding."""
        from megatron.hotpath.formats.record import BadTokens  # it needs msgspec

        bad = ids >= self._vocabulary
        mask = batch.get("loss_mask")
        if isinstance(mask, torch.Tensor) and mask.is_cpu and mask.shape == ids.shape:
            # Padding and placeholders have no loss, at their own place or at the one before it.
            has_loss = _as_array(mask != 0)
            bad &= has_loss
            bad[..., 1:] &= has_loss[..., :-1]
        if not bad.any():
            return False
        highest = min(int(ids[bad].max()), 2**53)
        note = BadTokens(int(bad.sum()), highest, self._vocabulary, step=phases.step)
        if waits.recorder:
            waits.recorder.notes.append(note)
        console.warn(f"warning: rank {dist.get_rank()}: {note.warning}")
        return True


def _split_vocabulary(loop: Loop) -> int:
    """Return the rows of the largest embedding here that is split over ranks, or 0 if none is."""
    chunks = [chunk for chunk in loop.model() if isinstance(chunk, torch.nn.Module)]
    sizes = [
        (vars(module).get("num_embeddings"), vars(module).get("num_embeddings_per_partition"))
        for chunk in chunks
        for module in chunk.modules()
    ]
    return max((rows for rows, here in sizes if rows and here and here < rows), default=0)


@contextlib.contextmanager
def checking(loop: Loop) -> Iterator[None]:
    checker = _Checker(vocabulary := _split_vocabulary(loop))
    if vocabulary:
        batch_observers.append(checker.check)
    try:
        yield
    finally:
        checker.stop()
