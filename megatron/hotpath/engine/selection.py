"""Works out which patches the user's flags turn off."""

from collections.abc import Sequence

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.settings import OPTIONS, Settings
from megatron.hotpath.engine.patch import Patch

RECOMMENDED = "recommended"


def disabled(patches: Sequence[Patch], settings: Settings) -> dict[str, str]:
    """Map each patch that is off to the reason."""
    by_name = {patch.name: patch for patch in patches}
    enabled = settings.enable - {RECOMMENDED}
    if RECOMMENDED in settings.enable:
        enabled |= {patch.name for patch in patches if patch.recommended}
    if unknown := ((settings.disable - {"all"}) | enabled) - by_name.keys():
        raise UsageError(f"no patch is called {min(unknown)!r}; there are {', '.join(by_name)}")
    if vital := [name for name in sorted(settings.disable - {"all"}) if by_name[name].essential]:
        raise UsageError(f"{vital[0]} cannot be disabled: Megatron needs it to start")

    # `all` spares the patches that our other flags ask for, so one can audit stock Megatron.
    ours = settings.given & OPTIONS.keys()
    spared = set(enabled)
    for patch in reversed(patches):
        if patch.essential or patch.name in spared or ours.intersection(patch.asked_by):
            spared.update([patch.name, *patch.requires])

    off = {}
    for patch in patches:
        if patch.name in settings.disable or (
            "all" in settings.disable and patch.name not in spared
        ):
            off[patch.name] = ""
        elif patch.opt_in and patch.name not in enabled:
            off[patch.name] = f"opt in with --hotpath-enable {patch.name}"
            off[patch.name] += f", or {RECOMMENDED}" if patch.recommended else ""
    return off
