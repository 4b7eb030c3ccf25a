"""Suspects that only a trace shows: file calls, host waits and calls to the allocator."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from megatron.hotpath.analysis.diagnosis.floors import Floors
from megatron.hotpath.analysis.diagnosis.suspects import Suspect, ranks_of
from megatron.hotpath.analysis.findings import Cause
from megatron.hotpath.analysis.model.work import PARTS, Cure
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.analysis.sources.traces import names
from megatron.hotpath.analysis.sources.traces.model import (
    COST,
    COUNT,
    HOST,
    ByStep,
    CallSite,
    RankSummary,
)
from megatron.hotpath.analysis.steps import Grid, Mask
from megatron.hotpath.base.text import counted
from megatron.hotpath.formats.advice import EXPANDABLE_SEGMENTS
from megatron.hotpath.formats.known_sites import KnownSite
from megatron.hotpath.formats.phases import OCCASIONAL

_ADVICE: dict[Cause, str] = {
    "file_io": "Move the call out of the step, or keep its result. On a shared filesystem one "
    "slow call holds up every rank.",
    "host_sync": "Keep the value on the GPU, or read it a step later; copy to and from pinned "
    "memory with non_blocking=True.",
    "allocator": "The caching allocator is still going to the driver. Remove empty_cache() calls "
    f"(--empty-unused-memory-level 0), leave more memory free, or set {EXPANDABLE_SEGMENTS}.",
}
_LIBRARIES = ("torch/", "numpy/", "<frozen", "pathlib", "logging/")

type _Sites = dict[int, list[CallSite]]  # by row


class Calls:
    def __init__(self, run: Run, summaries: Sequence[RankSummary]) -> None:
        by_rank = {summary.rank: summary for summary in summaries}
        self._run, self._summaries = run, [by_rank[rank] for rank in run.ranks]
        # One step may be the profiler's first, which it disturbs.
        self._floor_us = (
            1000 * Floors.of(run).cost * (2 if len(run.steps) + len(run.warm_up) == 1 else 1)
        )
        self.warnings: list[str] = []
        self.suspects = [*self._file_calls(), *self._host_waits(), *self._allocator()]
        self.suspects.sort(key=lambda suspect: -_size(suspect))

    def _file_calls(self) -> Iterator[Suspect]:
        for known, sites in self._by_explanation(lambda summary: summary.file_calls).items():
            figures = self._each_step("file calls", sites)
            costly = figures[HOST].mean(axis=1) >= self._floor_us
            if known and known.patch:
                rows = figures[COUNT].any(axis=1)
            elif not (rows := costly).any():
                # A call that is quick on this filesystem today is a risk if every step makes it.
                sites = {row: self._habits(row, its) for row, its in sites.items()}
                figures = self._each_step("file calls", sites)
                rows = figures[COUNT].any(axis=1)
            if rows.any():
                said = "{calls}, {host} in {period}." + self._idle(
                    " The GPU had nothing to do for {cost} of that."
                )
                yield self._suspect("file_io", known, sites, figures, rows, said)

    def _host_waits(self) -> Iterator[Suspect]:
        for known, sites in self._by_explanation(lambda summary: summary.host_waits).items():
            figures = self._each_step("host waits", sites)
            rows = figures[COST].mean(axis=1) >= 2 * self._floor_us
            if known and known.patch:
                rows = figures[COUNT].any(axis=1)
            if rows.any():
                said = "{calls} left the GPU with nothing to do for about {cost} in {period}."
                yield self._suspect("host_sync", known, sites, figures, rows, said)

    def _allocator(self) -> Iterator[Suspect]:
        figures = self._recurring("allocations", [[s.allocator.by_step] for s in self._summaries])
        if (rows := figures[COST].mean(axis=1) >= 2 * self._floor_us).any():
            said = "Allocating and freeing memory took {host} in {period}."
            said += self._idle(" The GPU had nothing to do for {cost} of that.")
            yield self._suspect("allocator", None, {}, figures, rows, said)

    def _idle(self, sentence: str) -> str:
        return sentence * self._run.on_device

    def _by_explanation(
        self, of: Callable[[RankSummary], list[CallSite]]
    ) -> dict[KnownSite | None, _Sites]:
        """The sites that hold up an ordinary step, with those that one patch removes together."""
        first: dict[str, KnownSite] = {}
        groups: dict[KnownSite | None, _Sites] = defaultdict(lambda: defaultdict(list))
        for row, summary in enumerate(self._summaries):
            for site in of(summary):
                if site.by_step and site.phase not in OCCASIONAL and not _scans_modules(site):
                    known = first.setdefault(site.known.advice, site.known) if site.known else None
                    groups[known][row].append(site)
        return groups

    def _habits(self, row: int, sites: list[CallSite]) -> list[CallSite]:
        summary = self._summaries[row]
        return [
            site
            for site in sites
            if names.PATH_CALL.fullmatch(site.call)
            and site.phase != "data"
            and site.by_step.keys() >= set(self._run.steps) & {s.number for s in summary.steps}
            and (summary.has_steps or site.count > 1 or site.phase in ("backward", "optimizer"))
        ]

    def _each_step(self, what: str, sites: _Sites) -> Grid:
        rows = range(len(self._summaries))
        return self._recurring(
            what, [[site.by_step for site in sites.get(row, ())] for row in rows]
        )

    def _recurring(self, what: str, by_row: list[list[ByStep]]) -> Grid:
        """By figure, rank and step. What one step alone did, as in a first call, is left out."""
        run = self._run
        columns = {step: column for column, step in enumerate([*run.warm_up, *run.steps])}
        figures = np.zeros((3, len(by_row), len(columns)))
        for row, sites in enumerate(by_row):
            for step, its in (pair for site in sites for pair in site.items()):
                if step in columns:
                    figures[:, row, columns[step]] += its
        if len(columns) > 1:
            ordered = np.sort(figures, axis=2)
            most, second = ordered[..., -1:], ordered[..., -2:-1]
            capped = np.where(most > 2 * second, np.minimum(figures, second), figures)
            once, figures = (figures - capped)[COST], capped
            row, column = np.unravel_index(once.argmax(), once.shape)
            if once[row, column] >= 1000 * Floors.of(run).burst:
                self.warnings.append(
                    f"{what} cost rank {run.ranks[row]} {_ms(once[row, column])} more in step "
                    f"{list(columns)[column]} than in any other, which is no cost per step"
                )
        return figures[..., len(run.warm_up) :]

    def _suspect(
        self,
        cause: Cause,
        known: KnownSite | None,
        sites: _Sites,
        figures: Grid,
        rows: Mask,
        said: str,
    ) -> Suspect:
        run = self._run
        top = int(
            np.where(rows, figures[COST].sum(axis=1) + figures[HOST].sum(axis=1) / 1e3, -1).argmax()
        )
        its = sorted(sites.get(top, ()), key=lambda site: (-site.cost_us, -site.total_us))
        evidence = f"Worst on rank {run.ranks[top]}. " * bool(rows.sum() > 1) + said.format(
            calls=_tally(its, run.steps),
            host=_ms(figures[HOST, top].sum()),
            cost=_ms(figures[COST, top].sum()),
            period=counted(len(run.steps), "step")
            if self._summaries[top].has_steps
            else "the trace",
        )
        # The model has no place for a call, so each part of the rank's work gives its share.
        parts = (
            ["data"]
            if its and its[0].phase == "data"
            else [p for p in PARTS if p not in ("data", "gc")]
        )
        own = {part: np.nan_to_num(run.own_ms(*PARTS[part])) for part in parts}
        share = figures[COST] * rows[:, None] / 1000 / np.fmax(sum(own.values()), 1e-9)
        return Suspect(
            cause,
            ranks_of(run, rows),
            f"{evidence} {_origin(its[0])}" if its else evidence,
            known.advice if known else _ADVICE[cause],
            Cure({part: ms * share for part, ms in own.items()}),
        )


def _size(suspect: Suspect) -> float:
    assert isinstance(suspect.cure, Cure)
    return float(np.sum(list(suspect.cure.saved_ms.values())))


def _scans_modules(site: CallSite) -> bool:
    """Python does so once, for the first `inspect.getmodule` that finds no answer."""
    functions = [frame[1] for frame in map(names.frame, site.stack) if frame]
    return "getmodule" in functions and "realpath" in functions


def _tally(sites: Sequence[CallSite], steps: Sequence[int]) -> str:
    calls: Counter[str] = Counter()
    phases: Counter[str] = Counter()
    for site in sites:
        count = int(sum(site.by_step[step][COUNT] for step in steps if step in site.by_step))
        calls[site.call] += count
        phases[site.phase] += count
    where = ", ".join(f"{count:,} in {phase}" for phase, count in (+phases).most_common())
    what = "/".join(call for call, _ in (+calls).most_common())
    return f"{counted(calls.total(), f'{what} call')} ({where})"


def _origin(site: CallSite) -> str:
    if site.known:
        return site.known.purpose
    callers = site.stack[:-1]
    own = [frame for frame in callers if names.frame(frame) and not _in_library(frame)]
    where = (own or [frame for frame in callers if names.frame(frame)] or callers)[-1:]
    return f"The costliest is under {where[0]}." if where else "The trace names no caller."


def _in_library(frame: str) -> bool:
    return any(f"/{library}" in f"/{frame}" for library in _LIBRARIES)


def _ms(microseconds: float) -> str:
    return f"{microseconds / 1e3:,.2f} ms"
