"""Prints the state of a job's patches: at start-up, when one stops working, and at exit."""

import atexit
from collections import Counter
from collections.abc import Iterable

from megatron.hotpath import __version__
from megatron.hotpath.base import console, cores, settings
from megatron.hotpath.base.errors import HotpathError
from megatron.hotpath.engine import current
from megatron.hotpath.engine.installer import ANY_LOOP
from megatron.hotpath.engine.patch import State, Status

_MOST_LINES = 3  # about single patches. The last line takes all that are left

_announced: list[str | None] = []  # the loops for which the totals were printed
_printed: set[tuple[str, str]] = set()  # the patches that have had a line, with what it said
_faults: dict[str, list[str]] = {}


def print_changes() -> None:
    """Print each patch that is newly skipped or only partly applied, and a new loop's totals."""
    statuses, loop = current.statuses(), current.engine.loop if current.engine else None
    _stop_if_a_wanted_patch_is_skipped(statuses)
    if not _announced:
        console.say("\n".join(_heading()))
        atexit.register(_print_summary)
    if _announced[-1:] != [loop]:
        _announced.append(loop)
        console.say(_totals(statuses, loop))
    notes = [
        (status.patch.name, f"{status.state} ({status.detail})")
        for status in statuses
        if status.state is State.SKIPPED or (status.state is State.APPLIED and status.detail)
    ]
    if new := _merged(note for note in notes if note not in _printed):
        _printed.update(notes)
        lines = [*new[: _MOST_LINES - 1], "; ".join(new[_MOST_LINES - 1 :])]
        console.say("\n".join(f"  {line}" for line in lines if line))


def _merged(notes: Iterable[tuple[str, str]]) -> list[str]:
    """Return each patch's name and remark. A loop on Core has many alike, which are joined."""
    if not (current.engine and current.engine.loop == ANY_LOOP):
        return [f"{name} {remark}" for name, remark in notes]
    names: dict[str, list[str]] = {}
    for name, remark in notes:
        names.setdefault(remark, []).append(name)
    return [f"{', '.join(each)} {remark}" for remark, each in names.items()]


def _heading() -> list[str]:
    core = cores.imported()
    return [
        f"megatron-hotpath {__version__} on Megatron Core {core.version} from {core.folder}",
        *(f"warning: {warning}" for warning in cores.warnings_for(core.version)),
    ]


def _totals(statuses: list[Status], loop: str | None) -> str:
    counts = Counter(status.state for status in statuses)
    totals = ", ".join(f"{counts[state]} {state}" for state in State if counts[state])
    if loop == ANY_LOOP:
        return f"patches: {totals}. Steps are found from Megatron Core's calls"
    return f"patches: {totals}. `hotpath patches` lists them"


def fault(name: str, what: str) -> None:
    """Warn, once, that an applied patch is not doing its job."""
    if what not in _faults.setdefault(name, []):
        _faults[name].append(what)
        console.say(f"warning: the patch {name} is not working: {what}")


def reset() -> None:
    atexit.unregister(_print_summary)
    _announced.clear()
    _printed.clear()
    _faults.clear()


def _stop_if_a_wanted_patch_is_skipped(statuses: list[Status]) -> None:
    chosen = settings.current
    for status in statuses:
        patch = status.patch
        flags = [flag for flag in patch.asked_by if flag in chosen.given]
        flags += ["--hotpath-enable"] if patch.name in chosen.enable else []
        if status.state is State.SKIPPED and flags:
            why = f"{flags[0]} needs the patch {patch.name}, which cannot apply: {status.detail}"
            console.stop(HotpathError(why))


def _print_summary() -> None:
    if console.stopped:  # the reason for the stop should be the last line
        return
    final = [status for status in current.statuses() if status.patch.name not in _faults]
    for heading, names in {
        "called": [s.patch.name for s in final if s.called],
        "applied, never called": [s.patch.name for s in final if s.called is False],
        "skipped": _merged(
            (s.patch.name, f"({s.detail})") for s in final if s.state is State.SKIPPED
        ),
        "not working": list(_faults),
    }.items():
        if names:
            console.say(f"patches {heading}: {', '.join(names)}")
