"""Run any Megatron script, unchanged, on patched Megatron.

torchrun ... -m megatron.hotpath.run their/pretrain_gpt.py <flags>
"""

import os
import runpy
import sys

from megatron.hotpath import install
from megatron.hotpath.base import console
from megatron.hotpath.base.errors import UsageError


def main() -> None:
    if sys.argv[1:] in (["-h"], ["--help"]):
        print(__doc__)
        return
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        console.stop(UsageError("name the script first: -m megatron.hotpath.run SCRIPT [flags]"))
    script = sys.argv[1]
    if not os.path.isfile(script):
        console.stop(UsageError(f"there is no script at {script!r}"))

    # Put the script's folder first, as `python SCRIPT` does, so a checkout uses its own Megatron.
    del sys.argv[0]
    folder = os.path.dirname(os.path.realpath(script))
    sys.path[: 0 if sys.flags.safe_path else 1] = [folder]
    install()

    from megatron.hotpath.job.patches.startup.patch import stop_without_a_device

    stop_without_a_device()
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
