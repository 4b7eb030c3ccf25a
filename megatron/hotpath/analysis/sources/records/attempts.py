"""Groups the ranks' records into a job's attempts, and chooses the attempts for one report."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from megatron.hotpath.analysis.sources.records.rank_file import RankAttempt, RankFile, attempt_key
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.text import counted, name_numbers
from megatron.hotpath.formats.record import Start

_TOO_FEW_STEPS = 4  # an attempt with no more steps than this has too few to judge after its warm-up
_APART_SECONDS = 600  # warn if the ranks of one attempt began further apart than this
# Settings that change how long a step should take.
_SETTINGS_THAT_SHAPE_A_STEP = re.compile(
    "parallel|batch_size|seq_length|recompute|num_layers|hidden_size|experts|cuda_graph|fp8|overlap"
)


@dataclass(eq=False)
class Attempt:
    """One start of a job, on all of its ranks."""

    parts: list[RankAttempt]  # by rank
    number: int = 0  # from 1, oldest first

    @property
    def start(self) -> Start:
        return self.parts[0].start

    @cached_property
    def steps(self) -> int:
        return max(part.recorded for part in self.parts)

    @cached_property
    def last_step(self) -> int:
        return max(part.last_step for part in self.parts)

    def has_steps_in(self, window: range) -> bool:
        return any(len(part.recorded_in(window)) for part in self.parts)

    def is_laid_out_as(self, other: "Attempt") -> bool:
        """Return whether each rank has the same work in both attempts.

        A setting that only one of the two recorded is not compared.
        """
        ours, theirs = self._layout, other._layout
        return all(ours[key] == theirs[key] for key in ours.keys() & theirs.keys())

    @cached_property
    def _layout(self) -> dict[Hashable, object]:
        start = self.start
        layout: dict[Hashable, object] = {"size": (start.world_size, start.stages)}
        layout |= {p.start.rank: (p.start.stage, p.start.tensor_rank) for p in self.parts}
        layout |= {
            name: value
            for name, value in start.settings.items()
            if _SETTINGS_THAT_SHAPE_A_STEP.search(name)
        }
        return layout | ({"model": (start.gpu, start.chunks, start.layers)} if start.layers else {})


def group(files: Sequence[RankFile]) -> list[Attempt]:
    """Return the attempts in these files, numbered from the oldest."""
    alike: dict[Hashable, dict[int, list[RankAttempt]]] = defaultdict(lambda: defaultdict(list))
    for part in (part for file in files for part in file.parts):
        alike[attempt_key(part.start)][part.start.rank].append(part)
    attempts = [attempt for ranks in alike.values() for attempt in _split_by_time(ranks)]
    attempts.sort(key=lambda attempt: attempt.start.time)
    for number, attempt in enumerate(attempts, 1):
        attempt.number = number
    return attempts


def _split_by_time(ranks: dict[int, list[RankAttempt]]) -> list[Attempt]:
    """Separate attempts that began at the same step with the same layout.

    Clocks differ between machines, so each rank's starts are matched in order. Times decide only
    for a rank that missed an attempt.
    """
    times = [part.start.time for part in max(ranks.values(), key=len)]
    found: list[dict[int, RankAttempt]] = [{} for _ in times]
    for rank, parts in sorted(ranks.items()):
        for index, part in enumerate(parts):
            distances = [abs(time - part.start.time) for time in times]
            attempt = index if len(parts) == len(times) else distances.index(min(distances))
            found[attempt][rank] = part
    return [Attempt(list(parts.values())) for parts in found]


def choose(
    attempts: Sequence[Attempt], number: int | None, window: range, warnings: list[str]
) -> list[Attempt]:
    """Return attempt `number`, or else the newest attempt with steps and those that it resumes.

    The oldest comes first. Each attempt that is left out gets an entry in `warnings`.
    """
    if number is not None:
        if not 1 <= number <= len(attempts):
            raise UsageError(f"no attempt {number}: there is only {_named(attempts)}")
        chosen = [attempts[number - 1]]
    else:
        chosen = _newest_chain(attempts, window, warnings)
    for attempt in chosen:
        times = [part.start.time for part in attempt.parts]
        if (apart := max(times) - min(times)) > _APART_SECONDS:
            warnings.append(
                f"The ranks of attempt {attempt.number} began {apart / 60:,.0f} minutes apart. "
                "Either their clocks differ, or these files are of two jobs."
            )
    return chosen


def _newest_chain(attempts: Sequence[Attempt], window: range, warnings: list[str]) -> list[Attempt]:
    chosen: list[Attempt] = []
    left_out: dict[str, list[Attempt]] = defaultdict(list)
    usable = [attempt for attempt in attempts if attempt.has_steps_in(window)]
    for index, attempt in reversed(list(enumerate(usable))):
        why = _why_too_short(attempt, usable[:index]) or (
            chosen and _why_separate(attempt, chosen[0])
        )
        if why:
            left_out[why].append(attempt)
        else:
            chosen.insert(0, attempt)
    for why, some in left_out.items():
        warnings.append(f"Left out: {_named(some)}, {why}. Use --attempt {some[0].number}.")
    if chosen and not attempts[-1].steps:
        warnings.append(f"Attempt {len(attempts)} has begun, and has finished no step.")
    return chosen or [attempts[-1]]


def _why_too_short(attempt: Attempt, earlier: Sequence[Attempt]) -> str:
    """Return why `attempt` is too short to report, or an empty string.

    A restart that died at once must not hide the attempt before it.
    """
    before = next((each for each in reversed(earlier) if each.steps > _TOO_FEW_STEPS), None)
    if attempt.steps > _TOO_FEW_STEPS or before is None:
        return ""
    if before.last_step > attempt.last_step or _why_separate(before, attempt):
        return f"with only {counted(attempt.steps, 'step')}"
    return ""


def _why_separate(earlier: Attempt, later: Attempt) -> str:
    """Return why `later` does not carry on from `earlier`, or an empty string if it does."""
    same_rank = earlier.start.rank == later.start.rank
    if same_rank and earlier.parts[0].last_time > later.start.time:
        return "which ran at the same time: two jobs share this folder"
    if not earlier.is_laid_out_as(later):
        return "with another number of ranks, layout or batch"
    if later.start.counts_from_1:
        return "whose step numbers are used again; give `hotpath.step` yours to join a resumed run"
    if later.start.first_step <= 1:
        return "after which the run began anew: two jobs share this folder, or none was saved"
    return ""


def _named(attempts: Sequence[Attempt]) -> str:
    return name_numbers("attempt", (attempt.number for attempt in attempts))
