"""Words the `hotpath plan` command that searches for a layout in which a job fits."""

import math
import re
import shlex

from megatron.hotpath.analysis.failures.failure import GpuCause
from megatron.hotpath.base.redaction import HIDDEN
from megatron.hotpath.formats.memory import Launch, OutOfMemory

_GPUS = re.compile(r"\b(A100|H100|H200|B200|GB200|B300)\b")  # those that `--gpu` takes


def for_job(state: OutOfMemory, world_size: int) -> str | None:
    """Return the command that searches for a layout of this job, if it has Megatron's flags."""
    if state.launch is None:
        return None
    script = ["--script", state.launch.script] if state.launch.script else []
    return shlex.join([*_start(state, world_size), *script, "--search", "--", *state.launch.flags])


def without_flags(state: OutOfMemory, world_size: int) -> str:
    """Return a sentence for a job of an earlier hotpath, which did not store its flags."""
    start = shlex.join(_start(state, world_size))
    return f"To see which layouts fit, put the job's flags after `{start} --search --`."


def _start(state: OutOfMemory, world_size: int) -> list[str]:
    gib = math.floor(100 * state.total / 2**30) / 100
    name = ["--gpu", found[0].lower()] if (found := _GPUS.search(state.gpu)) else []
    return ["hotpath", "plan", "--gpus", str(world_size), "--memory-gib", f"{gib:g}", *name]


def introduction(launch: Launch, cause: GpuCause) -> str:
    """Return the sentence that comes before the command."""
    to_do = []
    if launch.own_flags:
        to_do.append(f"add your script's own flags ({', '.join(launch.own_flags)})")
    if any(HIDDEN in word for word in (launch.script, *launch.flags)):
        to_do.append(f"fill in each {HIDDEN}")
    purpose = {
        "too_large": "To find a layout that fits, with no GPU",
        "growth": "Another layout only delays the error. To see what the job needs without growth",
    }.get(cause, "If that is not enough, to find a layout that leaves more room")
    return f"{purpose}, {' and '.join(to_do)}, and run:" if to_do else f"{purpose}, run:"
