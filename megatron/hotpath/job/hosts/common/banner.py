"""What a run says about its patches: at its start, when one turns out to fail, and at its end."""

import atexit

from megatron.hotpath import __version__
from megatron.hotpath.base import console, cores, settings
from megatron.hotpath.base.errors import HotpathError
from megatron.hotpath.engine import State, Status, current

_said: dict[str, str] = {}  # each patch's line
_faults: dict[str, list[str]] = {}


def announce(loop: str | None) -> None:
    """Say which Megatron this is and what became of each patch. A later call says what is new."""
    if current.engine is None:
        return
    current.engine.choose(loop)
    statuses = current.statuses()
    _stop_if_a_wanted_patch_is_skipped(statuses)
    lines = []
    if not _said:
        version, folder = cores.imported()
        lines.append(f"megatron-hotpath {__version__} on Megatron Core {version} from {folder}")
        lines += [f"warning: {warning}" for warning in cores.warnings_for(version)]
        atexit.register(_say_what_ran)
    for status in statuses:
        detail = f" ({status.detail})" if status.detail else ""
        line = f"  {status.patch.name:<17} {status.state}{detail}"
        if _said.get(status.patch.name) != line:
            _said[status.patch.name] = line
            lines.append(line)
    if lines:
        console.say("\n".join(lines))


def announced() -> bool:
    return bool(_said)


def fault(name: str, what: str) -> None:
    """That patch is in place, but is not doing its job."""
    if what not in _faults.setdefault(name, []):
        _faults[name].append(what)
        console.say(f"warning: the patch {name} is not working: {what}")


def forget() -> None:
    atexit.unregister(_say_what_ran)
    _said.clear()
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


def _say_what_ran() -> None:
    if console.stopped:  # the reason should be the last line
        return
    final = [status for status in current.statuses() if status.patch.name not in _faults]
    for heading, names in {
        "called": [s.patch.name for s in final if s.called],
        "applied, never called": [s.patch.name for s in final if s.called is False],
        "skipped": [f"{s.patch.name} ({s.detail})" for s in final if s.state is State.SKIPPED],
        "not working": list(_faults),
    }.items():
        if names:
            console.say(f"patches {heading}: {', '.join(names)}")
