"""Formats an audit as text: each call site once, with the ranks that have it."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from megatron.hotpath.base.text import counted, name_numbers, one_line
from megatron.hotpath.formats import frames, known_sites
from megatron.hotpath.job.monitors.audit.sites import MAX_PATHS, Frame, Site, Tally
from megatron.hotpath.job.monitors.audit.workers import WorkerAudit

_DEPTH = 14  # how many of a stack's innermost frames are shown
_DEPTH_IN_BACKGROUND = 4

type TallyByRank = dict[int, Tally]
type SitesByRank = Mapping[int, Mapping[Site, Tally]]
type Explainer = Callable[[Site], str | None]


class RankAudit(NamedTuple):
    """Everything that the audit found on one rank."""

    sites: Mapping[Site, Tally]
    workers: WorkerAudit
    calls_on_our_threads: int = 0

    def digest(self) -> str:
        """Return a text that is equal on ranks with the same call sites, whatever their figures."""
        # A thread's name may hold a number that differs between ranks.
        sites = {ascii(site._replace(thread="")) for site in (*self.sites, *self.workers.sites)}
        return hashlib.blake2b("".join(sorted(sites)).encode(), digest_size=8).hexdigest()


def lines(
    audits: Mapping[int, RankAudit],
    steps: range,
    states: Mapping[str, str],
    gpu: bool,
    loop: str = "",
) -> Iterator[str]:
    """Yield the audit's lines.

    `states` maps each patch's name to its state in this run, and `loop` is as in the start line.
    """
    why = partial(_explain, states=states, loop=loop)
    yield (
        f"audit of {name_numbers('step', steps)} on {name_numbers('rank', audits)}. "
        "Counts and times are totals of these steps, on the rank with the most."
    )
    ranks = {rank: audit.sites for rank, audit in audits.items()}
    in_workers = {rank: audit.workers.sites for rank, audit in audits.items()}
    silent = [rank for rank, audit in audits.items() if audit.workers.silent]
    files = "file calls" + (", without the loader's" if silent or any(in_workers.values()) else "")
    waits = "host waits" if gpu else "host waits that a GPU would have"
    yield from _section(files, ranks, why, lambda s: s.cause == "file_io" and not s.background)
    yield from _section(waits, ranks, why, lambda s: s.cause != "file_io" and not s.background)
    if any(audit.workers.workers > audit.workers.silent for audit in audits.values()):
        heading = "in loader workers, holding up the step if they fall behind"
        yield from _section(heading, in_workers, why, lambda site: True)
    heading = "on other threads, not holding up the step"
    yield from _section(heading, ranks, why, lambda site: site.background)
    if ours := max(audit.calls_on_our_threads for audit in audits.values()):
        yield f"Not listed: {counted(ours, 'call')} on hotpath's own background threads."
    if silent:
        yield f"Not audited: loader workers of {name_numbers('rank', silent)}, which ended or hung."
    yield (
        "Not seen: page faults on mapped files, calls inside compiled libraries, "
        "processes other than a torch DataLoader's workers."
    )


def _section(
    heading: str, ranks: SitesByRank, why: Explainer, chosen: Callable[[Site], bool]
) -> Iterator[str]:
    sites: dict[Site, TallyByRank] = defaultdict(dict)
    for rank, seen in ranks.items():
        for site in filter(chosen, seen):
            sites[site][rank] = seen[site]
    count = max(sum(seen[s].count for s in sites if s in seen) for seen in ranks.values())
    yield f"{heading}: {count or 'none'}"
    for site in sorted(sites, key=lambda site: -_seconds(sites[site])):
        yield from map(one_line, _describe(site, sites[site], why(site)))


def _seconds(by_rank: TallyByRank) -> float:
    return max(tally.seconds for tally in by_rank.values())


def _describe(site: Site, by_rank: TallyByRank, why: str | None) -> Iterator[str]:
    facts = [
        f"{site.call} x{max(tally.count for tally in by_rank.values())}",
        f"{_seconds(by_rank) * 1000:.3f} ms",
        site.phase and f"phase {site.phase}",
        site.thread and f"thread {site.thread}",
        name_numbers("rank", by_rank),
    ]
    yield "  " + " | ".join(filter(None, facts))
    if paths := list(dict.fromkeys(path for tally in by_rank.values() for path in tally.paths)):
        more = " and others" if len(paths) > MAX_PATHS else ""
        yield f"    path: {', '.join(paths[:MAX_PATHS])}{more}"
    if why:
        yield f"    {why}"
    stack = frames.without_our_wrappers([_show(frame) for frame in site.stack])
    for frame in stack[-(_DEPTH_IN_BACKGROUND if site.background else _DEPTH) :]:
        yield f"      {frame}"


def _show(frame: Frame) -> str:
    place = f"{frames.short(frame.file)}:{frame.line} in " if frame.line else ""
    return place + frame.function


def _explain(site: Site, states: Mapping[str, str], loop: str) -> str | None:
    """Return what a known site is for and what would remove it, or None for any other site."""
    if site.reason:
        return site.reason
    stack = [(frame.file, frame.function) for frame in site.stack]
    known = known_sites.explain(stack, site.cause, loop)
    if known is None:
        return None
    if known.patch is None:
        return f"{known.purpose} {known.advice}"
    state = states.get(known.patch, "absent")
    if state == "applied":
        return f"{known.purpose} The `{known.patch}` patch is applied, and leaves this one."
    return f"{known.purpose} The `{known.patch}` patch removes it, and is {state} in this run."
