"""Names the line behind a finding in a loop on Core, from the lines that the watchdog counted."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.formats import frames
from megatron.hotpath.formats.pulse import MOST_LINES, Heartbeat

_LEAST_SAMPLES = 5
_STANDARD_ERRORS = 3
_IDLE_IN_RAY = "/ray/_private/worker.py:"


def added_to(finding: Finding, heartbeats: Mapping[int, Heartbeat]) -> Finding:
    """Return the finding with a sentence on its line, if the samples single one out."""
    sentence = ""
    if finding.cause == "between_updates":
        sentence = _commonest_outside(heartbeats)
    elif finding.cause in ("straggler", "file_io"):
        sentence = _commoner_than_on_peers(finding, heartbeats)
    return replace(finding, evidence=f"{finding.evidence} {sentence}".strip())


def _commonest_outside(heartbeats: Mapping[int, Heartbeat]) -> str:
    counts = sum((Counter(each.lines_outside) for each in heartbeats.values()), Counter[str]())
    for line, count in counts.most_common(1):
        if count >= max(_LEAST_SAMPLES, counts.total() / 2):
            if _IDLE_IN_RAY in line:
                return "Outside the step, these workers were mostly idle, waiting for Ray's driver."
            return f"Outside the step, ranks were mostly at {frames.short(line)}."
    return ""


def _counts(heartbeat: Heartbeat, line: str) -> int:
    """Return the most samples that a rank can have had at a line. It stores only the commonest."""
    return sum(
        lines.get(line, min(lines.values()) if len(lines) >= MOST_LINES else 0)
        for lines in (heartbeat.lines_in_steps, heartbeat.lines_outside)
    )


def _commoner_than_on_peers(finding: Finding, heartbeats: Mapping[int, Heartbeat]) -> str:
    best = (float(_STANDARD_ERRORS), "")
    for own in [heartbeats[rank] for rank in finding.ranks if rank in heartbeats][:8]:
        peers = [
            each
            for each in heartbeats.values()
            if each.stage == own.stage and each.rank not in finding.ranks and each.samples
        ]
        for line, count in (Counter(own.lines_in_steps) + Counter(own.lines_outside)).items():
            if not peers or count < _LEAST_SAMPLES:
                continue
            usual = own.samples * statistics.median(_counts(p, line) / p.samples for p in peers)
            sentence = (
                f"Rank {own.rank} was at {frames.short(line)} in {count:,} of {own.samples:,} "
                f"samples, and its peers in about {usual:,.0f}."
            )
            best = max(best, ((count - usual) / math.sqrt(count + usual), sentence))
    return best[1]
