"""Finds the lines of code at which the watchdog saw ranks during their slow steps."""

import contextlib
import statistics
from collections import defaultdict
from dataclasses import dataclass

import msgspec

from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.base.text import counted, name_numbers
from megatron.hotpath.formats import frames, pulse

_decode = msgspec.json.Decoder(pulse.SlowStep).decode


@dataclass(frozen=True)
class SlowPlace:
    line: str
    phase: str
    ranks: list[int]
    steps: list[int]
    extra_ms: float  # the median time by which those steps ran over
    stack: list[str]

    @property
    def evidence(self) -> str:
        return (
            f"In {counted(len(self.steps), 'slow step')}, {name_numbers('rank', self.ranks)} spent "
            f"about {self.extra_ms:,.0f} ms more at {self.line}."
        )


def slow_places(run: Run) -> list[SlowPlace]:
    """Return one place for each function in which ranks spent slow steps, the costliest first."""
    by_function: dict[str, list[tuple[int, pulse.SlowStep]]] = defaultdict(list)
    for start in run.starts:
        for slow in _read(run, start.rank).values():
            # Skip the entry of a step that a later attempt ran again, and that was not slow then.
            replaced = slow.step >= start.first_step and slow.time < start.time
            if not replaced and 2 * slow.matching > slow.samples:
                function = frames.function_of(frames.own_line(slow.stack))
                by_function[function].append((start.rank, slow))
    places = [
        SlowPlace(
            frames.short(frames.own_line(found[0][1].stack)),
            found[0][1].phase,
            sorted({rank for rank, _ in found}),
            sorted({slow.step for _, slow in found}),
            statistics.median(slow.extra_ms for _, slow in found),
            found[0][1].stack,
        )
        for found in by_function.values()
    ]
    return sorted(places, key=lambda place: -place.extra_ms * len(place.steps))


def _read(run: Run, rank: int) -> dict[int, pulse.SlowStep]:
    path, found = pulse.file_of(run.directory / pulse.FOLDER, rank, "slow"), {}
    with contextlib.suppress(OSError):
        for line in path.read_bytes().splitlines() if path.is_file() else ():
            with contextlib.suppress(ValueError, RecursionError):
                slow = _decode(line)
                if slow.format == pulse.FORMAT and run.steps[0] <= slow.step <= run.steps[-1]:
                    found[slow.step] = slow
    return found
