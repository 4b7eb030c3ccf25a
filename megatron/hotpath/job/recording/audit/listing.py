"""The audit as text: each call site once, with the ranks that have it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from megatron.hotpath.base.text import name_numbers, one_line
from megatron.hotpath.formats import known_sites
from megatron.hotpath.job.recording import timers
from megatron.hotpath.job.recording.audit.ledger import MAX_PATHS, Frame, Site, Tally
from megatron.hotpath.job.step import check_queue

_DEPTH = 14  # frames shown, innermost
_DEPTH_IN_BACKGROUND = 4
_LIBRARY = re.compile(r".*/(?:(?:site|dist)-packages/|lib/python[\d.]+/|(?=megatron/))")
_OURS = {  # by the beginning of a file's path
    timers.__path__[0]: "Timers are read, and compared across ranks, in the steps that print them.",
    check_queue.__file__: "The one read that a step needs: it keeps a NaN from the weights.",
}

type ByRank = dict[int, Tally]


def lines(
    ranks: Mapping[int, Mapping[Site, Tally]], steps: range, states: Mapping[str, str], gpu: bool
) -> Iterator[str]:
    """`states` maps each patch's name to its state in this run."""
    sites: dict[Site, ByRank] = defaultdict(dict)
    for rank, seen in ranks.items():
        for site, tally in seen.items():
            sites[site][rank] = tally
    yield (
        f"audit of {name_numbers('step', steps)} on {name_numbers('rank', ranks)}. "
        "Counts and times are totals of these steps, on the rank with the most."
    )
    waits = "host waits" if gpu else "host waits that a GPU would have"
    for heading, chosen in {
        "file calls": [s for s in sites if s.cause == "file_io" and not s.background],
        waits: [s for s in sites if s.cause == "host_sync" and not s.background],
        "on other threads, not holding up the step": [s for s in sites if s.background],
    }.items():
        count = max(sum(seen[s].count for s in chosen if s in seen) for seen in ranks.values())
        yield f"{heading}: {count or 'none'}"
        for site in sorted(chosen, key=lambda site: -_seconds(sites[site])):
            yield from map(one_line, _describe(site, sites[site], states))
    yield "Not seen: page faults on mapped files, calls inside compiled libraries, loader workers."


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
    place = f"{_LIBRARY.sub('', frame.file, count=1)}:{frame.line} in " if frame.line else ""
    return place + frame.function


def _explain(site: Site, states: Mapping[str, str]) -> str | None:
    for part, purpose in _OURS.items():
        if any(frame.file.startswith(part) for frame in site.stack):
            return purpose
    known = known_sites.explain([(frame.file, frame.function) for frame in site.stack], site.cause)
    if known is None:
        return None
    if known.patch is None:
        return f"{known.purpose} {known.advice}"
    state = states.get(known.patch, "absent")
    if state == "applied":
        return f"{known.purpose} The `{known.patch}` patch is applied, and leaves this one."
    return f"{known.purpose} The `{known.patch}` patch removes it, and is {state} in this run."
