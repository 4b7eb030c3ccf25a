"""Finds the time that traces show torch.compile taking in step after step."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from megatron.hotpath.analysis.diagnosis.candidates import Candidate, name_steps, ranks_of
from megatron.hotpath.analysis.diagnosis.thresholds import MIN_RECURRENCES, Thresholds
from megatron.hotpath.analysis.grids import Grid
from megatron.hotpath.analysis.model.work import NOT_GC, Fix, split_among_parts
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.analysis.sources.traces.summary import RankSummary, TracedCompile
from megatron.hotpath.base.text import counted, name_numbers

_ADVICE = (
    "A trace does not hold torch's reason, but `hotpath report` gives it. Give the function the "
    "same shapes and Python values in every call, or compile it with dynamic=True, and call "
    "torch.compile only once."
)


class TracedCompiles:
    """Collects the `candidates`, of which there is one at most, or else the `warnings`.

    torch compiles a function again when it first meets a second shape, so one or two are normal.
    """

    def __init__(self, run: Run, summaries: Sequence[RankSummary]) -> None:
        self.candidates: list[Candidate] = []
        self.warnings: list[str] = []
        by_rank = {summary.rank: summary.compiles for summary in summaries}
        columns = {step: column for column, step in enumerate(run.steps)}
        self._run = run
        self._by_row = [[c for c in by_rank[rank] if c.step in columns] for rank in run.ranks]
        self._ms = {part: np.zeros((len(run.ranks), len(columns))) for part in NOT_GC}
        for row, compiles in enumerate(self._by_row):
            for each in compiles:
                if part := self._part_of(each.phase):
                    self._ms[part][row, columns[each.step]] += each.cost_us / 1000
        lost = np.asarray(sum(self._ms.values()))
        if lost.max(axis=0).mean() < Thresholds.of(run).cost:
            return
        steps = int(lost.any(axis=0).sum())
        if steps >= max(2, min(MIN_RECURRENCES, len(columns))):
            self.candidates.append(self._candidate(lost))
        else:
            when = name_numbers("step", np.asarray(run.steps)[lost.any(axis=0)])
            self.warnings.append(
                f"torch.compile cost {lost.max(axis=0).sum():,.1f} ms in {when}; record more "
                "steps, or later ones, to see whether it goes on compiling"
            )

    def _part_of(self, phase: str) -> str | None:
        """Return the part of the step that holds this phase, or None for a save or evaluation."""
        if phase == "other" and self._run.traced and "forward" in self._run.traced.unlabelled:
            return "forward"
        return next((part for part, phases in NOT_GC.items() if phase in phases), None)

    def _candidate(self, lost: Grid) -> Candidate:
        run, by_rank = self._run, lost.sum(axis=1)
        top = int(by_rank.argmax())
        compiles = self._by_row[top]
        evidence = (
            f"torch.compile compiled {name_steps(run, lost.any(axis=0))}. Rank {run.ranks[top]} "
            f"spent {sum(each.total_us for each in compiles) / 1000:,.1f} ms in "
            f"{counted(len(compiles), 'compile')}. "
        )
        if run.on_device:
            evidence += f"The GPU had nothing to do for {by_rank[top]:,.1f} ms of that. "
        return Candidate(
            "recompile",
            ranks_of(run, by_rank >= by_rank[top] / 4),
            evidence + _describe_costliest(compiles),
            _ADVICE,
            Fix(self._saved_ms(lost), evens_microbatches=lost > 0),
        )

    def _saved_ms(self, lost: Grid) -> dict[str, Grid]:
        """Take each compile from its own part, and what does not fit there from the other parts."""
        room = np.stack([np.nan_to_num(self._run.own_ms(*phases)) for phases in NOT_GC.values()])
        return split_among_parts(lost, np.stack(list(self._ms.values())), room)


def _describe_costliest(compiles: Sequence[TracedCompile]) -> str:
    """Return sentences on the function that took longest to compile, as far as the trace shows."""
    by_function: dict[str, list[TracedCompile]] = defaultdict(list)
    for each in compiles:
        by_function[each.function or each.id.partition("/")[0]].append(each)
    worst = max(by_function.values(), key=lambda group: sum(each.total_us for each in group))
    first, last = worst[0], worst[-1]
    phase = Counter(each.phase for each in worst).most_common(1)[0][0]
    text = f"The costliest function is {first.function}, " if first.function else "Most of it is "
    text += f"under {first.caller}, " if first.caller else ""
    text += f"in {phase}."
    if first.id and first.id != last.id:
        text += f" Its compiles have the ids {first.id} to {last.id} in torch's logs."
    elif first.id:
        text += f" Its compile has the id {first.id} in torch's logs."
    if not (first.function or first.caller):
        text += " A trace with Python stacks would name the function."
    return text
