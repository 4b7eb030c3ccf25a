"""Time a training loop whose compute is replaced by sleep."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_BINS_PER_E = 100  # waits are counted in bins 1% wide, which ranks can add up


@dataclass
class Timing:
    """One rank's times in one epoch.

    The first step starts the loader's workers, so only `bytes_asked` and `wall_s` include it.
    """

    steps: int = 0
    compute_s: float = 0.0
    wait_s: float = 0.0
    waits: Counter[int] = field(default_factory=Counter)  # a histogram, by bin number
    bytes_asked: int = 0
    wall_s: float = 0.0

    @property
    def total_s(self) -> float:
        return self.compute_s + self.wait_s

    @property
    def au_percent(self) -> float:
        """Accelerator utilisation: the share of the time that a GPU would have computed."""
        return 100 * self.compute_s / self.total_s


class RankReads(NamedTuple):
    timing: Timing
    bytes_fetched: int  # from storage, as the kernel counted them


def emulate(batches: Iterable[Any], compute_ms: float, bytes_of: Callable[[Any], int]) -> Timing:
    """Take each batch and sleep for `compute_ms`, and time the waits for the batches."""
    timing = Timing()
    started = asked = time.perf_counter()
    for step, batch in enumerate(batches):
        delivered = time.perf_counter()
        timing.bytes_asked += bytes_of(batch)
        time.sleep(max(0.0, delivered + compute_ms / 1000 - time.perf_counter()))
        done = time.perf_counter()
        if step:
            timing.steps += 1
            timing.compute_s += done - delivered
            timing.wait_s += delivered - asked
            timing.waits[round(_BINS_PER_E * math.log(max(delivered - asked, 1e-9)))] += 1
        asked = done
    timing.wall_s = asked - started
    return timing


def percentiles_ms(timings: Iterable[Timing]) -> dict[str, float]:
    """Return percentiles of the wait for a batch, over all the ranks' timings."""
    waits: Counter[int] = Counter()
    for timing in timings:
        waits.update(timing.waits)
    shares = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
    found: dict[str, float] = {}
    seen, total = 0, waits.total()
    for bin_number, count in sorted(waits.items()):
        seen += count
        for name, share in shares.items():
            if seen >= share * total:
                found.setdefault(name, 1000 * math.exp(bin_number / _BINS_PER_E))
    return found
