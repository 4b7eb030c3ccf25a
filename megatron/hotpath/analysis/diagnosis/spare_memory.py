"""Says whether a run has the memory that a piece of advice would take.

Each answer is True where the record cannot tell, as in a trace or on a CPU.
"""

from typing import TYPE_CHECKING

import numpy as np

from megatron.hotpath.analysis.grids import Series, max_over_ranks
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.formats.advice.setup import Memory

if TYPE_CHECKING:
    from megatron.hotpath.analysis.model.predictions import Prediction

_MARGIN = 0.03  # the share of a GPU that must stay free
_SOME = 0.1  # the share of a GPU or a host that a change of unknown cost is taken to need


def _latest(run: Run, name: str) -> Series:
    """Return each rank's highest figure in the latest attempt."""
    first = np.searchsorted(run.steps, run.shown[-1].start.first_step) if run.shown else 0
    return max_over_ranks(run.counts[name][:, min(int(first), len(run.steps) - 1) :].T)


def _fits_on_gpus(run: Run, more_bytes: Series | float = 0, share: float = 0) -> bool:
    if "gpu" in run.short_of:
        return False
    totals = np.array([start.gpu_bytes or np.nan for start in run.starts])
    needed = _latest(run, "allocated_bytes") + _latest(run, "other_gpu_bytes") + more_bytes
    return not (needed > (1 - _MARGIN - share) * totals).any()


def has_room(run: Run, memory: Memory) -> bool:
    """Return whether every GPU, or every host, has the memory that a change takes."""
    if run.traced:
        return True
    if memory == "host":
        used, limit = _latest(run, "host_used_bytes"), _latest(run, "host_limit_bytes")
        return "host" not in run.short_of and not (used > (1 - _SOME) * limit).any()
    if memory == "gpu":
        return _fits_on_gpus(run, share=_SOME)
    # An old record has no count of what is held between steps, so all memory counts as either kind.
    held, allocated = _latest(run, "held_bytes"), _latest(run, "allocated_bytes")
    if memory == "activations":
        return _fits_on_gpus(run, allocated - held)
    return _fits_on_gpus(run, np.where(held > 0, held, allocated))


def that_fit(run: Run, predictions: list["Prediction"]) -> list["Prediction"]:
    """Return the predictions, without one that moves a layer to GPUs that have no room for it."""

    def fits(prediction: "Prediction") -> bool:
        if prediction.change != "move_layer" or run.traced:
            return True
        rows = np.array([start.stage == prediction.to_stage for start in run.starts])
        layers = np.array([start.layers or np.inf for start in run.starts])
        return _fits_on_gpus(run, np.where(rows, _latest(run, "allocated_bytes") / layers, np.nan))

    return list(filter(fits, predictions))
