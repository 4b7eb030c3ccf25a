"""Aligns the ranks' steps into grids of ranks by steps."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megatron.hotpath.analysis.grids import Grid, Numbers, quantile
from megatron.hotpath.analysis.sources.records.rank_file import EXTRAS, WIDTH, RankAttempt
from megatron.hotpath.analysis.sources.run import Batch
from megatron.hotpath.formats.phases import PHASES
from megatron.hotpath.formats.record import COUNTS
from megatron.hotpath.formats.schedule import Schedule

_MICROBATCHES = 3 * len(PHASES) + COUNTS.index("microbatches")
_PASSES = WIDTH - len(EXTRAS) + EXTRAS.index("passes")
_MOST_PASSES = 1 << 14  # a larger count is damaged, and would take hours to replay


class KeptPart(NamedTuple):
    part: RankAttempt
    kept: range  # the steps that the user chose, and that no later attempt ran again


class Aligned(NamedTuple):
    figures: Grid  # by figure (WIDTH of them), rank and step
    batches: list[Batch]


def align(ranks: Sequence[Sequence[KeptPart]], steps: Numbers) -> Aligned:
    """Return the ranks' figures and passes in `steps`. Each part is emptied to save memory."""
    # Ranks are the first axis, so that this array's pages are touched only as the parts are freed.
    by_rank = np.empty((len(ranks), WIDTH, len(steps)), np.float32)
    found = []
    for row, parts in enumerate(ranks):
        by_rank[row] = np.nan
        for part, chosen in parts:
            values, numbers = part.take_rows(), np.array(part.steps, np.int64)
            kept = np.isin(numbers, steps) & (numbers < chosen.stop)
            columns = np.searchsorted(steps, numbers[kept])
            by_rank[row][:, columns] = values[kept].T
            sizes = 2 * values[:, _PASSES].astype(np.intp)
            found.append((row, part, columns, (sizes.cumsum() - sizes)[kept], sizes[kept]))
    figures = by_rank.swapaxes(0, 1)

    start = ranks[0][-1].part.start
    chunks = min(start.chunks, _MOST_PASSES)
    counts = quantile(figures[_MICROBATCHES], 0.5, axis=0).clip(1, _MOST_PASSES // chunks)
    batches = []
    for count in np.unique(counts):
        schedule = Schedule(start.stages, int(count), chunks, start.chunk_group)
        columns = np.flatnonzero(counts == count)
        has_passes = (figures[_PASSES][:, columns] == schedule.passes).any()
        shape = 2, schedule.passes, len(ranks), len(columns)
        batches.append(
            Batch(schedule, columns, np.zeros(shape, np.float32) if has_passes else None)
        )

    for row, part, columns, offsets, sizes in found:
        flat, part.passes = np.frombuffer(part.passes, np.float32), array("f")
        for schedule, wanted, passes in batches:
            if passes is not None:
                fits = (sizes == 2 * schedule.passes) & np.isin(columns, wanted)
                us = flat[offsets[fits] + np.arange(2 * schedule.passes)[:, None]].clip(0)
                places = np.searchsorted(wanted, columns[fits])
                passes[:, :, row, places] = us.reshape(2, schedule.passes, -1) / 1000
    return Aligned(figures, sorted(batches, key=lambda batch: batch.columns[-1]))
