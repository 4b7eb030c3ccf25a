"""Print hotpath's own lines in a training job's log."""

import os
import sys
from typing import NoReturn

from megatron.hotpath.base.errors import HotpathError

PREFIX = "[hotpath]"

stopped = False  # whether `stop` has been called


def say(text: str) -> None:
    """Print `text` on rank 0 only.

    The rank is read from the launcher's variables, so this needs no process group.
    """
    if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
        print("\n".join(f"{PREFIX} {line}" for line in text.splitlines()), flush=True)


def warn(text: str) -> None:
    """Print `text` to stderr on any rank, in one write so that ranks' lines do not mix."""
    sys.stderr.write(f"{PREFIX} {text}\n")
    sys.stderr.flush()


def stop(error: HotpathError) -> NoReturn:
    """End the job with one line and no traceback, even from deep inside Megatron."""
    global stopped
    stopped = True
    warn(str(error))
    raise SystemExit(error.exit_code)
