"""Words the ways to make a job smaller, and the `hotpath plan` command that searches them."""

import math
import re
import shlex
from itertools import pairwise

from megatron.hotpath.analysis.failures.failure import GpuCause
from megatron.hotpath.base.redaction import HIDDEN
from megatron.hotpath.formats.memory import Launch, OutOfMemory

_GPUS = re.compile(r"\b(A100|H100|H200|B200|GB200|B300)\b")  # those that `--gpu` takes
_SPLIT = "more tensor or context parallelism"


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


class Wording:
    """Names what a job has not done yet: in its flags, or in plain words if it has none."""

    def __init__(self, launch: Launch | None) -> None:
        self._flags = dict(pairwise([*launch.flags, ""])) if launch else None

    def fewer_activations(self) -> str:
        if (flags := self._flags) is None:
            return _either(["smaller microbatches", "more recomputation", _SPLIT])
        ways = []
        if flags.get("--micro-batch-size", "1") != "1":
            ways.append("a smaller --micro-batch-size")
        if flags.get("--recompute-granularity") != "full":
            ways.append("more recomputation")
        return _either([*ways, _SPLIT])

    def less_state(self) -> str:
        ways = ["more tensor or pipeline parallelism", "more GPUs"]
        if self._flags is None:
            ways[-1] = "a distributed optimizer on more GPUs"
        elif not any(
            "fsdp" in flag or flag == "--use-distributed-optimizer" for flag in self._flags
        ):
            ways[-1] = "--use-distributed-optimizer with several data-parallel ranks"
        return _either(ways)


def _either(ways: list[str]) -> str:
    return f"use {', '.join(ways[:-1])}, or {ways[-1]}" if ways[1:] else f"use {ways[0]}"
