"""Run the request in a folder, and leave its outcome there: `-m ...planner.rank FOLDER`."""

import os
import runpy
import sys
from pathlib import Path

from megatron.hotpath.base import settings
from megatron.hotpath.job.install import install_with
from megatron.hotpath.planner import messages
from megatron.hotpath.planner.rank import guards
from megatron.hotpath.planner.rank.dry_run import DryRun


def _without_our_outputs(given: list[str]) -> list[str]:
    """Return Megatron's flags. Of our own settings, keep only the job's choice of patches."""
    chosen, flags = settings.parse(given, os.environ)
    for name in (settings.VERIFY_VARIABLE, *(each.variable for each in settings.OPTIONS.values())):
        os.environ.pop(name, None)
    os.environ["HOTPATH_DISABLE"] = ",".join(chosen.disable)
    os.environ["HOTPATH_ENABLE"] = ",".join(chosen.enable)
    # This one takes effect before Megatron has validated its flags, and costs no GPU memory.
    return [flag for flag in flags if flag != "--inprocess-restart"]


def main(folder: Path) -> None:
    request = messages.read(folder / messages.REQUEST, messages.Request)
    assert request is not None
    guards.install(request.flags, folder)
    sys.argv = [request.script or "pretrain_gpt.py", *_without_our_outputs(request.flags)]
    if request.script:  # as `python SCRIPT` does, so that a checkout uses its own Megatron
        sys.path[: 0 if sys.flags.safe_path else 1] = [os.path.dirname(request.script)]
    run = DryRun(request, folder)
    install_with([run.patch()])
    try:
        if request.script:
            runpy.run_path(request.script, run_name="__main__")
        else:
            runpy.run_module("megatron.hotpath.gpt", run_name="__main__")
    except Exception as error:
        run.fail(error)
    run.refuse("the script ended without training. plan follows Megatron-LM's `pretrain`")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
