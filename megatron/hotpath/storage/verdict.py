"""From one node's evidence in one epoch to `cold`, `unknown` or `contaminated`."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from megatron.hotpath.storage.evidence import CacheState
from megatron.hotpath.storage.sizes import format_size

_ACCOUNTED = 0.8  # the share of known reads that the byte counter must show


class Verdict(enum.StrEnum):
    COLD = "cold"
    UNKNOWN = "unknown"
    CONTAMINATED = "contaminated"


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=list(Verdict).index)


@dataclass(frozen=True)
class Evidence:
    before: CacheState
    after: CacheState
    calibrated: bool  # the byte counter saw a known cold read
    # These two are for the whole machine: nodes that share a kernel fetch for each other.
    asked: int
    counted: int

    @property
    def newly_cached(self) -> int | None:
        if self.before.resident_bytes is None or self.after.resident_bytes is None:
            return None
        return self.after.resident_bytes - self.before.resident_bytes

    @property
    def counter_holds(self) -> bool:
        """Calibrated, or else borne out by how much the page cache grew."""
        if self.calibrated:
            return True
        if self.newly_cached is None or not self.after.resident_bytes:
            return False
        return self.counted >= _ACCOUNTED * self.newly_cached


def judge(evidence: Evidence) -> tuple[Verdict, list[str]]:
    before = evidence.before
    cached, doubts = list(before.cached), before.eviction_errors + before.doubts
    if evidence.calibrated and not cached:
        counted = format_size(evidence.counted)
        if evidence.counted < _ACCOUNTED * (evidence.newly_cached or 0):
            cached.append(
                f"{format_size(evidence.newly_cached or 0)} entered the page cache but the loaders "
                f"fetched {counted}: another process was reading the dataset"
            )
        elif evidence.counted < _ACCOUNTED * evidence.asked:
            cached.append(
                f"only {counted} of the {format_size(evidence.asked)} asked for came from storage: "
                "does the blend repeat a small dataset?"
            )
    # A check that finds nothing after an epoch of reading would have found nothing anyway.
    if not evidence.after.resident_bytes and not doubts and not cached:
        doubts.append("the epoch's reads did not show in the page cache, so it proves nothing here")
    verdict = Verdict.CONTAMINATED if cached else Verdict.UNKNOWN if doubts else Verdict.COLD
    return verdict, cached + doubts
