"""Finds the causes that only a trace shows: file calls, host waits and calls to the allocator."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from megatron.hotpath.analysis.diagnosis.candidates import Candidate, ranks_of
from megatron.hotpath.analysis.diagnosis.thresholds import Thresholds
from megatron.hotpath.analysis.findings import Cause
from megatron.hotpath.analysis.grids import Grid, Mask
from megatron.hotpath.analysis.model.work import PARTS, Fix
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.analysis.sources.traces import names
from megatron.hotpath.analysis.sources.traces.summary import (
    COST,
    COUNT,
    HOST,
    ByStep,
    CallSite,
    RankSummary,
)
from megatron.hotpath.base.text import counted
from megatron.hotpath.formats.advice import table
from megatron.hotpath.formats.advice.remedy import sentences
from megatron.hotpath.formats.advice.setup import Setup
from megatron.hotpath.formats.known_sites import KnownSite
from megatron.hotpath.formats.phases import OCCASIONAL

_ADVICE: dict[Cause, str] = {
    "file_io": "Move the call out of the step, or keep its result. On a shared filesystem one "
    "slow call holds up every rank.",
    "host_sync": "Keep the value on the GPU, or read it a step later; copy to and from pinned "
    "memory with non_blocking=True.",
    "allocator": "The caching allocator is still going to the driver. Remove empty_cache() calls, "
    "and leave more memory free.",
}
_LIBRARIES = ("torch/", "numpy/", "<frozen", "pathlib", "logging/")

type _Sites = dict[int, list[CallSite]]  # by row


class CallSiteCauses:
    """Collects the `candidates`, largest first, and `warnings` of costs that came only once."""

    def __init__(self, run: Run, summaries: Sequence[RankSummary]) -> None:
        by_rank = {summary.rank: summary for summary in summaries}
        self._run, self._summaries = run, [by_rank[rank] for rank in run.ranks]
        # A lone step may be the profiler's first, which it slows, so its threshold is doubled.
        self._threshold_us = (
            1000 * Thresholds.of(run).cost * (2 if len(run.steps) + len(run.warm_up) == 1 else 1)
        )
        self.warnings: list[str] = []
        self.candidates = [*self._file_calls(), *self._host_waits(), *self._allocator()]
        self.candidates.sort(key=lambda candidate: -_saved_ms(candidate))

    def _file_calls(self) -> Iterator[Candidate]:
        for known, sites in self._group_by_remedy(lambda summary: summary.file_calls).items():
            figures = self._site_figures("file calls", sites)
            costly = figures[HOST].mean(axis=1) >= self._threshold_us
            if known and known.patch:
                rows = figures[COUNT].any(axis=1)
            elif not (rows := costly).any():
                # A call that is quick on this filesystem today is a risk if every step makes it.
                sites = {row: self._made_in_every_step(row, each) for row, each in sites.items()}
                figures = self._site_figures("file calls", sites)
                rows = figures[COUNT].any(axis=1)
            if rows.any():
                template = "{calls}, {host} in {period}." + self._gpu_idle_sentence()
                yield self._candidate("file_io", known, sites, figures, rows, template)

    def _host_waits(self) -> Iterator[Candidate]:
        for known, sites in self._group_by_remedy(lambda summary: summary.host_waits).items():
            figures = self._site_figures("host waits", sites)
            rows = figures[COST].mean(axis=1) >= 2 * self._threshold_us
            if known and known.patch:
                rows = figures[COUNT].any(axis=1)
            if rows.any():
                template = "{calls} left the GPU with nothing to do for about {cost} in {period}."
                yield self._candidate("host_sync", known, sites, figures, rows, template)

    def _allocator(self) -> Iterator[Candidate]:
        figures = self._recurring_figures(
            "allocations", [[s.allocator.by_step] for s in self._summaries]
        )
        if (rows := figures[COST].mean(axis=1) >= 2 * self._threshold_us).any():
            template = "Allocating and freeing memory took {host} in {period}."
            template += self._gpu_idle_sentence()
            yield self._candidate("allocator", None, {}, figures, rows, template)

    def _gpu_idle_sentence(self) -> str:
        return " The GPU had nothing to do for {cost} of that." if self._run.on_device else ""

    def _group_by_remedy(
        self, sites_of: Callable[[RankSummary], list[CallSite]]
    ) -> dict[KnownSite | None, _Sites]:
        """Return the sites that hold up an ordinary step, grouped by what would remove them.

        Known sites with the same patch or advice form one group. Unknown sites are under None.
        """
        first: dict[str, KnownSite] = {}
        groups: dict[KnownSite | None, _Sites] = defaultdict(lambda: defaultdict(list))
        for row, summary in enumerate(self._summaries):
            for site in sites_of(summary):
                if site.by_step and site.phase not in OCCASIONAL and not _scans_modules(site):
                    if known := site.known:
                        known = first.setdefault(known.patch or known.otherwise, known)
                    groups[known][row].append(site)
        return groups

    def _made_in_every_step(self, row: int, sites: list[CallSite]) -> list[CallSite]:
        """Return the sites that name a path in every step, outside the data loader."""
        summary = self._summaries[row]
        return [
            site
            for site in sites
            if names.PATH_CALL.fullmatch(site.call)
            and site.phase != "data"
            and site.by_step.keys() >= set(self._run.steps) & {s.number for s in summary.steps}
            and (summary.has_steps or site.count > 1 or site.phase in ("backward", "optimizer"))
        ]

    def _site_figures(self, what: str, sites: _Sites) -> Grid:
        rows = range(len(self._summaries))
        return self._recurring_figures(
            what, [[site.by_step for site in sites.get(row, ())] for row in rows]
        )

    def _recurring_figures(self, what: str, by_row: list[list[ByStep]]) -> Grid:
        """Return the calls' count, host time and cost, by figure, rank and step.

        What only one step did, such as a first call, is left out. If that is large, it gets a
        warning.
        """
        run = self._run
        columns = {step: column for column, step in enumerate([*run.warm_up, *run.steps])}
        figures = np.zeros((3, len(by_row), len(columns)))
        for row, sites in enumerate(by_row):
            for step, amounts in (pair for site in sites for pair in site.items()):
                if step in columns:
                    figures[:, row, columns[step]] += amounts
        if len(columns) > 1:
            ordered = np.sort(figures, axis=2)
            most, second = ordered[..., -1:], ordered[..., -2:-1]
            capped = np.where(most > 2 * second, np.minimum(figures, second), figures)
            once, figures = (figures - capped)[COST], capped
            row, column = np.unravel_index(once.argmax(), once.shape)
            if once[row, column] >= 1000 * Thresholds.of(run).burst:
                self.warnings.append(
                    f"{what} cost rank {run.ranks[row]} {_ms(once[row, column])} more in step "
                    f"{list(columns)[column]} than in any other, which is no cost per step"
                )
        return figures[..., len(run.warm_up) :]

    def _candidate(
        self,
        cause: Cause,
        known: KnownSite | None,
        sites: _Sites,
        figures: Grid,
        rows: Mask,
        template: str,
    ) -> Candidate:
        run = self._run
        top = int(
            np.where(rows, figures[COST].sum(axis=1) + figures[HOST].sum(axis=1) / 1e3, -1).argmax()
        )
        top_sites = sorted(sites.get(top, ()), key=lambda site: (-site.cost_us, -site.total_us))
        evidence = template.format(
            calls=_describe_counts(top_sites, run.steps),
            host=_ms(figures[HOST, top].sum()),
            cost=_ms(figures[COST, top].sum()),
            period=counted(len(run.steps), "step")
            if self._summaries[top].has_steps
            else "the trace",
        )
        if rows.sum() > 1:
            evidence = f"Worst on rank {run.ranks[top]}. {evidence}"
        # The model has no single calls, so take their cost from each part of the rank's work, in
        # proportion to its length.
        parts = (
            ["data"]
            if top_sites and top_sites[0].phase == "data"
            else [p for p in PARTS if p not in ("data", "gc")]
        )
        own = {part: np.nan_to_num(run.own_ms(*PARTS[part])) for part in parts}
        share = figures[COST] * rows[:, None] / 1000 / np.fmax(sum(own.values()), 1e-9)
        return Candidate(
            cause,
            ranks_of(run, rows),
            f"{evidence} {_describe_caller(top_sites[0])}" if top_sites else evidence,
            known.advice if known else _advice(cause, run),
            Fix({part: ms * share for part, ms in own.items()}),
            patch=known.patch if known else None,
        )


def _advice(cause: Cause, run: Run) -> str:
    more = (table.KEEP_THE_CACHE, table.EXPANDABLE_SEGMENTS) if cause == "allocator" else ()
    setup = Setup(other_loop=run.starts[0].loop)  # a trace has no settings
    return sentences(setup, _ADVICE[cause], *more)


def _saved_ms(candidate: Candidate) -> float:
    assert isinstance(candidate.fix, Fix)
    return float(np.sum(list(candidate.fix.saved_ms.values())))


def _scans_modules(site: CallSite) -> bool:
    """Return whether the call is from `inspect.getmodule` resolving every module's path.

    Python does that only once, for the first `getmodule` that finds no answer.
    """
    functions = [frame[1] for frame in map(names.frame, site.stack) if frame]
    return "getmodule" in functions and "realpath" in functions


def _describe_counts(sites: Sequence[CallSite], steps: Sequence[int]) -> str:
    """Return a phrase such as `12 stat calls (8 in backward, 4 in forward)`."""
    calls: Counter[str] = Counter()
    phases: Counter[str] = Counter()
    for site in sites:
        count = int(sum(site.by_step[step][COUNT] for step in steps if step in site.by_step))
        calls[site.call] += count
        phases[site.phase] += count
    where = ", ".join(f"{count:,} in {phase}" for phase, count in (+phases).most_common())
    what = "/".join(call for call, _ in (+calls).most_common())
    return f"{counted(calls.total(), f'{what} call')} ({where})"


def _describe_caller(site: CallSite) -> str:
    """Return a known site's purpose, or else name the innermost caller outside libraries."""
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
