"""What a training job prints on our behalf."""

import os
import sys
from typing import NoReturn

from megatron.hotpath.base.errors import HotpathError

PREFIX = "[hotpath]"

stopped = False


def say(text: str) -> None:
    """Print on rank 0 only. The rank comes from the launcher, so this works before and after
    the process group exists."""
    if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
        print("\n".join(f"{PREFIX} {line}" for line in text.splitlines()), flush=True)


def warn(text: str) -> None:
    """Print on this rank, whichever it is. One write, so that ranks do not cut into each other."""
    sys.stderr.write(f"{PREFIX} {text}\n")
    sys.stderr.flush()


def stop(error: HotpathError) -> NoReturn:
    """End the job with one line and no traceback, even from deep inside Megatron."""
    global stopped
    stopped = True
    warn(str(error))
    raise SystemExit(error.exit_code)
