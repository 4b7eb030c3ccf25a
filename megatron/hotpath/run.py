"""Run any Megatron script or module, unchanged, on patched Megatron.

torchrun ... -m megatron.hotpath.run their/pretrain_gpt.py <flags>
torchrun ... -m megatron.hotpath.run -m their.trainer <flags>
"""

import importlib.util
import os
import runpy
import sys

from megatron.hotpath import install
from megatron.hotpath.base import console
from megatron.hotpath.base.errors import UsageError

_USAGE = "name the script first: -m megatron.hotpath.run SCRIPT [flags], or -m MODULE in its place"


def _require_module(name: str) -> None:
    """Stop unless the module exists. This imports the packages above it."""
    try:
        found = not name.startswith(".") and importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # one of its own imports has failed
            raise
        found = None
    if not found:
        console.stop(UsageError(f"there is no module called {name!r}"))


def main() -> None:
    if sys.argv[1:] in (["-h"], ["--help"]):
        print(__doc__)
        return
    is_module = sys.argv[1:2] == ["-m"]
    target = "".join(sys.argv[1 + is_module : 2 + is_module])
    if not target or target.startswith("-"):
        console.stop(UsageError(_USAGE))
    del sys.argv[: 1 + is_module]
    if not is_module:
        if not os.path.isfile(target):
            console.stop(UsageError(f"there is no script at {target!r}"))
        # Put its folder first, as `python SCRIPT` does, so that a checkout uses its own Megatron.
        sys.path[: 0 if sys.flags.safe_path else 1] = [os.path.dirname(os.path.realpath(target))]
    install()

    from megatron.hotpath.job.loops import core_exit
    from megatron.hotpath.job.patches.startup.patch import stop_without_a_device

    # A Ray driver is no rank, and needs no GPU of its own.
    if "RANK" in os.environ or not importlib.util.find_spec("ray"):
        stop_without_a_device()
    with core_exit.launching():
        if is_module:
            _require_module(target)
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")


if __name__ == "__main__":
    main()
