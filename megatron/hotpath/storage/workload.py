"""Work out how much each rank reads, and how long it computes on each micro-batch."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megatron.hotpath.analysis.sources.records.reader import load_run
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.storage.dataset import Blend


@dataclass(frozen=True)
class Workload:
    seq_length: int
    micro_batch_size: int
    compute_ms: float  # per micro-batch
    ranks: int
    steps: int  # micro-batches per rank and epoch
    num_workers: int = 2
    mmap: bool = True
    random_reads: bool = False

    @property
    def samples(self) -> int:
        return self.steps * self.micro_batch_size * self.ranks


def steps_per_pass(blend: Blend, seq_length: int, samples_per_step: int) -> int:
    """Return the number of steps in one pass over the blend, or raise if it is under two."""
    samples = 0
    for source in blend.sources:
        if source.tokens <= seq_length:
            raise UsageError(f"{source.prefix} has {source.tokens:,} tokens: not one whole sample")
        samples += (source.tokens - 1) // seq_length
    if samples < 2 * samples_per_step:
        raise UsageError(
            f"the dataset has {samples:,} samples of this length, and the two steps that a "
            f"measurement needs take {2 * samples_per_step:,}"
        )
    return samples // samples_per_step


def recorded_compute_ms(directory: Path) -> float:
    """Return a recorded run's time per micro-batch, without its waits for data."""
    run = load_run(directory)
    # All ranks wait for the one whose data is latest.
    step_ms = np.nanmax(run.ordinary_ms, axis=0) - np.nanmax(run.phase_ms["data"], axis=0)
    micro_batches = np.nanmax(run.counts["microbatches"], axis=0)
    usable = (micro_batches > 0) & (step_ms > 0)
    if not usable.any():
        raise UsageError(f"{run.directory} records no micro-batches: give --compute-ms instead")
    return float(np.median(step_ms[usable] / micro_batches[usable]))
