"""The audit as text: each call site once, with the ranks that have it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from megatron.hotpath.base.text import name_numbers, one_line
from megatron.hotpath.formats import frames, known_sites
from megatron.hotpath.job.recording import timers
from megatron.hotpath.job.recording.audit.ledger import MAX_PATHS, Frame, Site, Tally
from megatron.hotpath.job.recording.audit.workers import Heard
from megatron.hotpath.job.step.check_queue import CheckQueue

_DEPTH = 14  # frames shown, innermost
_DEPTH_IN_BACKGROUND = 4
_TIMERS = "Timers are read, and compared across ranks, in the steps that print them."
_GATE = "The one read that a step needs: it keeps a NaN from the weights."

type ByRank = dict[int, Tally]
type Seen = Mapping[int, Mapping[Site, Tally]]  # by rank


def lines(
    ranks: Seen, steps: range, states: Mapping[str, str], gpu: bool, workers: Mapping[int, Heard]
) -> Iterator[str]:
    """`states` maps each patch's name to its state in this run."""
    yield (
        f"audit of {name_numbers('step', steps)} on {name_numbers('rank', ranks)}. "
        "Counts and times are totals of these steps, on the rank with the most."
    )
    in_workers = {rank: heard.sites for rank, heard in workers.items()}
    silent = [rank for rank, heard in workers.items() if heard.silent]
    files = "file calls" + (", without the loader's" if silent or any(in_workers.values()) else "")
    waits = "host waits" if gpu else "host waits that a GPU would have"
    yield from _section(files, ranks, states, lambda s: s.cause == "file_io" and not s.background)
    yield from _section(waits, ranks, states, lambda s: s.cause != "file_io" and not s.background)
    if any(heard.workers > heard.silent for heard in workers.values()):
        heading = "in loader workers, holding up the step if they fall behind"
        yield from _section(heading, in_workers, states, lambda site: True)
    heading = "on other threads, not holding up the step"
    yield from _section(heading, ranks, states, lambda site: site.background)
    if silent:
        yield f"Not heard: loader workers of {name_numbers('rank', silent)}, which ended or hung."
    yield (
        "Not seen: page faults on mapped files, calls inside compiled libraries, "
        "processes other than a torch DataLoader's workers."
    )


def _section(
    heading: str, ranks: Seen, states: Mapping[str, str], chosen: Callable[[Site], bool]
) -> Iterator[str]:
    sites: dict[Site, ByRank] = defaultdict(dict)
    for rank, seen in ranks.items():
        for site in filter(chosen, seen):
            sites[site][rank] = seen[site]
    count = max(sum(seen[s].count for s in sites if s in seen) for seen in ranks.values())
    yield f"{heading}: {count or 'none'}"
    for site in sorted(sites, key=lambda site: -_seconds(sites[site])):
        yield from map(one_line, _describe(site, sites[site], states))


def _seconds(by_rank: ByRank) -> float:
    return max(tally.seconds for tally in by_rank.values())


def _describe(site: Site, by_rank: ByRank, states: Mapping[str, str]) -> Iterator[str]:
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
    if why := _explain(site, states):
        yield f"    {why}"
    for frame in site.stack[-(_DEPTH_IN_BACKGROUND if site.background else _DEPTH) :]:
        yield f"      {_show(frame)}"


def _show(frame: Frame) -> str:
    place = f"{frames.short(frame.file)}:{frame.line} in " if frame.line else ""
    return place + frame.function


def _explain(site: Site, states: Mapping[str, str]) -> str | None:
    if site.reason:
        return site.reason
    if any(frame.file.startswith(timers.__path__[0]) for frame in site.stack):
        return _TIMERS
    if any(frame.function == CheckQueue.all_ranks_clear.__qualname__ for frame in site.stack):
        return _GATE
    known = known_sites.explain([(frame.file, frame.function) for frame in site.stack], site.cause)
    if known is None:
        return None
    if known.patch is None:
        return f"{known.purpose} {known.advice}"
    state = states.get(known.patch, "absent")
    if state == "applied":
        return f"{known.purpose} The `{known.patch}` patch is applied, and leaves this one."
    return f"{known.purpose} The `{known.patch}` patch removes it, and is {state} in this run."
