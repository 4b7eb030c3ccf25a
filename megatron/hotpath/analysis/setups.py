"""Gathers what a run shows of its job, so that advice can be checked against it."""

from functools import partial

from megatron.hotpath.analysis.diagnosis import spare_memory
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.formats.advice.setup import Setup


def setup_of(run: Run) -> Setup:
    """Return the setup of the run's latest attempt, which is the one that a user would change."""
    start = run.shown[-1].start if run.shown else run.starts[0]
    return Setup.of(
        start,
        on_gpu=run.on_device or bool(start.gpu),
        nodes=len({each.hostname for each in run.starts}),
        batch_varies=_batch_varies(run, start.first_step),
        has_room=partial(spare_memory.has_room, run),
    )


def _batch_varies(run: Run, first_step: int) -> bool:
    return sum(run.steps[batch.columns[-1]] >= first_step for batch in run.batches) > 1
