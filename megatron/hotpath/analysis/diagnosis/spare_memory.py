"""Says whether a run has the memory that a piece of advice would take.

Each answer is True where the record cannot tell, as in a trace or on a CPU.
"""

import numpy as np

from megatron.hotpath.analysis.grids import Series, max_over_ranks
from megatron.hotpath.analysis.model.predictions import Prediction
from megatron.hotpath.analysis.sources.run import Run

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


def for_larger_microbatches(run: Run) -> bool:
    """Return whether twice the activations would fit. An old record counts all memory as those."""
    if run.traced:
        return True
    return _fits_on_gpus(run, _latest(run, "allocated_bytes") - _latest(run, "held_bytes"))


def for_fewer_stages(run: Run) -> bool:
    """Return whether each GPU could hold twice as many layers."""
    if run.traced:
        return True
    held = _latest(run, "held_bytes")
    return _fits_on_gpus(run, np.where(held > 0, held, _latest(run, "allocated_bytes")))


def on_gpus(run: Run) -> bool:
    """Return whether every GPU has some room, as CUDA graphs and virtual stages need."""
    return bool(run.traced) or _fits_on_gpus(run, share=_SOME)


def that_fit(run: Run, predictions: list[Prediction]) -> list[Prediction]:
    """Return the predictions whose changes the GPUs have room for."""

    def fits(prediction: Prediction) -> bool:
        if prediction.change == "move_layer" and not run.traced:
            rows = np.array([start.stage == prediction.to_stage for start in run.starts])
            layers = np.array([start.layers or np.inf for start in run.starts])
            return _fits_on_gpus(
                run, np.where(rows, _latest(run, "allocated_bytes") / layers, np.nan)
            )
        return prediction.change != "virtual_stages" or on_gpus(run)

    return list(filter(fits, predictions))


def on_hosts(run: Run) -> bool:
    """Return whether every node has some room, as more workers and a copied checkpoint need."""
    if run.traced:
        return True
    used, limit = _latest(run, "host_used_bytes"), _latest(run, "host_limit_bytes")
    return "host" not in run.short_of and not (used > (1 - _SOME) * limit).any()
