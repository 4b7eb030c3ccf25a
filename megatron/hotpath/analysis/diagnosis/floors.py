"""How much time stands out from a run's noise. Costs come from the replay, never from here."""

from dataclasses import dataclass

import numpy as np

from megatron.hotpath.analysis.sources.run import Run

RECURRING = 3  # steps on which a delay must show before a rank is blamed for it


@dataclass(frozen=True)
class Floors:
    """In milliseconds. docs/report.md has the table."""

    cost: float  # worth a finding, averaged over all steps
    steady: float  # a delay in nearly every step
    burst: float  # a delay in some steps only
    uneven: float  # what the slowest rank of a step is behind the mean by chance
    left_over: float  # that a healthy run may leave unexplained

    @classmethod
    def of(cls, run: Run) -> "Floors":
        # GPUs repeat a step to within a percent. CPU cores share caches, clocks and neighbours.
        on_gpus, on_cpus = [0.01, 0.02, 0.05, 0.03, 0.05], [0.05, 0.1, 0.5, 0.15, 0.25]
        shares = on_gpus if run.on_device else on_cpus
        shares[1] *= 1 + 4 / len(run.steps) ** 0.5  # a few steps can all be slow by chance
        good_step_ms = float(np.nanquantile(run.ordinary_ms, 0.25))
        least_ms = 1.0 if run.on_device else 2.0
        return cls(*(max(least_ms, share * good_step_ms) for share in shares))
