"""How much lost time stands out from a run's noise.

Thresholds decide whether a cause is reported. Its cost always comes from the replay.
"""

from dataclasses import dataclass

from megatron.hotpath.analysis.sources.run import Run

MIN_RECURRENCES = 3  # a rank is blamed for a delay only if it shows in this many steps
MOSTLY_IDLE = 0.3  # a GPU that a trace shows idle for this share of the time is worth a remark


@dataclass(frozen=True)
class Thresholds:
    """One run's thresholds, all but `min_steps` in milliseconds. docs/report.md lists them."""

    cost: float  # the least cost, averaged over all steps, that makes a finding
    steady: float  # the least delay that counts if it is in nearly every step
    burst: float  # the least delay that counts if it is in some steps only
    uneven: float  # how far a step's slowest rank may be behind the mean by chance
    unexplained: float  # how much of the step a healthy run may leave unexplained
    fetch: float  # how long a rank may take to fetch its batches in every step
    min_steps: int  # the number of steps in which a steady delay must show

    @classmethod
    def of(cls, run: Run) -> "Thresholds":
        """Return the thresholds for a run, as shares of its lower-quartile step."""
        steps = len(run.steps)
        # GPUs repeat a step to within a percent. CPU cores share caches, clocks and neighbours.
        if run.on_device:
            cost, steady, burst, uneven, unexplained, least_ms = 0.01, 0.02, 0.05, 0.03, 0.05, 1.0
        else:
            cost, steady, burst, uneven, unexplained, least_ms = 0.05, 0.1, 0.5, 0.15, 0.25, 2.0
        if run.traced:  # a trace has few steps, but it measures every wait
            steady = min(steady, 0.05)
        steady *= 1 + 4 / steps**0.5  # a few steps can all be slow by chance
        fetch = min(2 * steady, 5 * cost) if run.traced and steps > 1 else 2 * steady
        good_step_ms = run.step_quantile_ms(0.25)

        def in_ms(share: float) -> float:
            return max(least_ms, share * good_step_ms)

        return cls(
            cost=in_ms(cost),
            steady=in_ms(steady),
            burst=in_ms(burst),
            uneven=in_ms(uneven),
            unexplained=in_ms(unexplained),
            fetch=in_ms(fetch),
            min_steps=min(MIN_RECURRENCES, steps) if run.traced else MIN_RECURRENCES,
        )
