"""From summaries to findings. A cost is the worst rank's, since the others wait for it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from megatron.hotpath.analysis.findings import Cause, Finding, costliest_first
from megatron.hotpath.analysis.sources.traces import names
from megatron.hotpath.analysis.sources.traces.model import CallSite, RankSummary, Stall
from megatron.hotpath.analysis.traces.arrivals import Arrivals
from megatron.hotpath.analysis.traces.stragglers import Straggler, find_straggler
from megatron.hotpath.base.text import counted
from megatron.hotpath.formats.advice import EXPANDABLE_SEGMENTS
from megatron.hotpath.formats.known_sites import KnownSite

# The share of the steps' time from which a cost is a finding.
SHARES: dict[Cause, float] = {
    "file_io": 0.01,
    "checkpoint": 0.01,
    "host_sync": 0.02,
    "gc": 0.02,
    "allocator": 0.02,
    "data_wait": 0.05,
    "exposed_comm": 0.10,
}

_ADVICE: dict[Cause, str] = {
    "file_io": "Move the call out of the step, or keep its result. On a shared filesystem one "
    "slow call holds up every rank.",
    "host_sync": "Keep the value on the GPU, or read it a step later; copy to and from pinned "
    "memory with non_blocking=True.",
    "gc": "Collect on all ranks in the same step, and seldom: --manual-gc --manual-gc-interval N "
    "in Megatron, or gc.disable() and your own gc.collect().",
    "allocator": "The caching allocator is still going to the driver. Remove empty_cache() calls "
    f"(--empty-unused-memory-level 0), leave more memory free, or set {EXPANDABLE_SEGMENTS}.",
    "data_wait": "Raise --num-workers (num_workers of the DataLoader), and check the storage with "
    "`hotpath storage`.",
    "exposed_comm": "Overlap it with compute (--overlap-grad-reduce, --overlap-param-gather, "
    "--tp-comm-overlap in Megatron), or give each rank more work per step. The figure includes "
    "any wait for ranks whose traces are not here.",
}
_LIBRARIES = ("torch/", "numpy/", "<frozen", "pathlib", "logging/")


@dataclass(frozen=True)
class _Charge:
    """One rank's part in a finding."""

    summary: RankSummary
    cost_us: float
    evidence: str


def diagnose(summaries: Sequence[RankSummary], arrivals: Sequence[Arrivals]) -> list[Finding]:
    straggler = find_straggler(summaries, arrivals)
    charges: dict[tuple[Cause, str], list[_Charge]] = defaultdict(list)
    for summary in summaries:
        for cause, advice, cost, evidence in (
            *_file_calls(summary),
            *_host_waits(summary),
            *_stalls(summary),
            *_exposed_comm(summary, straggler),
        ):
            charges[cause, advice].append(_Charge(summary, cost, evidence))

    findings = []
    for (cause, advice), group in charges.items():
        worst = max(group, key=lambda charge: charge.cost_us / len(charge.summary.steps))
        ranks = sorted({charge.summary.rank for charge in group})
        cost_ms = worst.cost_us / len(worst.summary.steps) / 1e3
        where = f"Worst on rank {worst.summary.rank}. " if len(ranks) > 1 else ""
        ms_per_step = cost_ms if worst.summary.has_steps else None
        findings.append(
            (cost_ms, Finding(cause, ranks, ms_per_step, where + worst.evidence, advice))
        )
    if straggler:
        findings.append((straggler.late_us / 1e3, straggler.finding))
    # Sorted here too, so that findings with no cost per step still come in order of cost.
    return costliest_first(finding for _, finding in sorted(findings, key=lambda pair: -pair[0]))


_Charges = Iterator[tuple[Cause, str, float, str]]  # cause, advice, cost, evidence


def _file_calls(summary: RankSummary) -> _Charges:
    for known, sites in _by_explanation(summary.file_calls).items():
        saving = all(site.phase == "checkpoint" for site in sites)
        cause: Cause = "checkpoint" if saving else "file_io"
        cost = sum(site.cost_us for site in sites)
        # A call that is quick on this filesystem today is still a risk if every step makes it.
        habits = [
            site
            for site in sites
            if names.PATH_CALL.fullmatch(site.call)
            and site.phase not in ("data", "checkpoint", "evaluation")
            and site.count_in_steps >= len(summary.steps)
            and (summary.has_steps or site.count > 1 or site.phase in ("backward", "optimizer"))
        ]
        costly = cost >= SHARES[cause] * summary.steps_us
        if costly or habits or (known and known.patch):
            sites = sites if costly or known else habits
            cost = sum(site.cost_us for site in sites)
            evidence = f"{_tally(sites)}, {_ms(cost)} in {_period(summary)}. {_origin(sites)}"
            yield cause, known.advice if known else _ADVICE["file_io"], cost, evidence


def _host_waits(summary: RankSummary) -> _Charges:
    for known, sites in _by_explanation(summary.host_waits).items():
        cost = sum(site.cost_us for site in sites)
        if known.patch if known else cost >= SHARES["host_sync"] * summary.steps_us:
            evidence = (
                f"{_tally(sites)} left the GPU idle for about {_ms(cost)} in {_period(summary)}. "
                f"{_origin(sites)}"
            )
            yield "host_sync", known.advice if known else _ADVICE["host_sync"], cost, evidence


def _stalls(summary: RankSummary) -> _Charges:
    stalls: list[tuple[Cause, str, Stall]] = [
        ("data_wait", "Fetching batches", summary.loader),
        ("gc", "Garbage collection", summary.gc),
        ("allocator", "Allocating and freeing memory", summary.allocator),
    ]
    for cause, what, stall in stalls:
        # Outside the device events there is no telling whether the GPU had work meanwhile, and
        # a lone step is disturbed by the profiler's start: there it takes more to be sure.
        doubt = 4 if summary.device else 2
        sure_us = stall.in_gaps_us if len(summary.steps) > 1 else stall.in_gaps_us / 2
        if max(sure_us, stall.cost_us / doubt) >= SHARES[cause] * summary.steps_us:
            evidence = (
                f"{what} took {_ms(stall.total_us)} in "
                f"{counted(stall.count, 'call')}, "
                f"{stall.total_us / summary.steps_us:.1%} of {_period(summary)}; the longest took "
                f"{_ms(stall.longest_us)}."
            )
            if summary.device:
                evidence += (
                    f" The GPU was idle for {_ms(stall.cost_us)} of that, "
                    f"{stall.cost_us / summary.steps_us:.1%} of the whole."
                )
            yield cause, _ADVICE[cause], stall.cost_us, evidence


def _exposed_comm(summary: RankSummary, straggler: Straggler | None) -> _Charges:
    exposed = [step.device.exposed_comm_us for step in summary.steps if step.device]
    # What a rank spends there beyond the late rank is waiting, and has its own finding.
    cost = sum(min(us, straggler.in_comm_us) if straggler else us for us in exposed)
    if cost >= SHARES["exposed_comm"] * summary.steps_us:
        evidence = (
            f"{_ms(cost)} of communication ran with no compute beside it, "
            f"{cost / summary.steps_us:.1%} of {_period(summary)}"
            f"{', not counting the wait for the late rank' if straggler else ''}."
        )
        yield "exposed_comm", _ADVICE["exposed_comm"], cost, evidence


def _by_explanation(sites: Sequence[CallSite]) -> dict[KnownSite | None, list[CallSite]]:
    """The sites that hold up a step, with those that one patch removes together."""
    groups: dict[object, list[CallSite]] = defaultdict(list)
    for site in sorted(sites, key=lambda site: -site.cost_us):
        if site.count_in_steps and not site.background:
            groups[site.known and site.known.advice].append(site)
    return {group[0].known: group for group in groups.values()}


def _tally(sites: Sequence[CallSite]) -> str:
    def count_by(key: Callable[[CallSite], str]) -> list[tuple[str, int]]:
        counts: Counter[str] = Counter()
        for site in sites:
            counts[key(site)] += site.count_in_steps
        return counts.most_common()

    calls = count_by(lambda site: site.call)
    total = sum(count for _, count in calls)
    phases = ", ".join(f"{count:,} in {phase}" for phase, count in count_by(lambda s: s.phase))
    return f"{counted(total, '/'.join(call for call, _ in calls) + ' call')} ({phases})"


def _origin(sites: Sequence[CallSite]) -> str:
    costliest = sites[0]
    if costliest.known:
        return costliest.known.purpose
    callers = costliest.stack[:-1]
    own = [frame for frame in callers if names.frame(frame) and not _in_library(frame)]
    where = (own or [frame for frame in callers if names.frame(frame)] or callers)[-1:]
    return f"The costliest is under {where[0]}." if where else "The trace names no caller."


def _in_library(frame: str) -> bool:
    return any(f"/{library}" in f"/{frame}" for library in _LIBRARIES)


def _period(summary: RankSummary) -> str:
    count = len(summary.steps)
    return counted(count, "step") if summary.has_steps else "the trace"


def _ms(microseconds: float) -> str:
    return f"{microseconds / 1e3:,.2f} ms"
