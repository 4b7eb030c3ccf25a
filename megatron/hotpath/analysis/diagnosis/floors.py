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
    fetch: float  # that a rank may spend on its batches in every step
    recurring: int  # steps that a steady delay needs

    @classmethod
    def of(cls, run: Run) -> "Floors":
        # GPUs repeat a step to within a percent. CPU cores share caches, clocks and neighbours.
        on_gpus, on_cpus = [0.01, 0.02, 0.05, 0.03, 0.05], [0.05, 0.1, 0.5, 0.15, 0.25]
        shares = on_gpus if run.on_device else on_cpus
        steps = len(run.steps)
        if run.traced:  # it has few steps, but no wait in it is guessed at
            shares[1] = min(shares[1], 0.05)
        shares[1] *= 1 + 4 / steps**0.5  # a few steps can all be slow by chance
        shares.append(
            min(2 * shares[1], 5 * shares[0]) if run.traced and steps > 1 else 2 * shares[1]
        )
        good_step_ms = float(np.nanquantile(run.ordinary_ms, 0.25))
        least_ms = 1.0 if run.on_device else 2.0
        cost, steady, burst, uneven, left, fetch = (max(least_ms, s * good_step_ms) for s in shares)
        recurring = min(RECURRING, steps) if run.traced else RECURRING
        return cls(cost, steady, burst, uneven, left, fetch, recurring)
