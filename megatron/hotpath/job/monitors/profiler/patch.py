"""The `profiler` patch: makes `--profile` capture the steps that it names.

Upstream's torch profiler counts steps from the start of the process and runs one early, so it
misses its window after a resume, or crashes. It writes nothing if the run ends first, and makes a
folder called `None`. Its nsys capture starts only on equality with the first step.

That code is inline in the training loop, so we cannot replace it. Instead hiding.py shows the loop
that profiling is off, and window.py runs the profilers from the phases.
"""

import contextlib
from collections.abc import Iterator

import torch

from megatron.hotpath.base import console
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.engine import Patch
from megatron.hotpath.job.loops import BRIDGE, MEGATRON_LM, Loop
from megatron.hotpath.job.loops.profile import Profile
from megatron.hotpath.job.monitors.profiler import hiding
from megatron.hotpath.job.monitors.profiler.window import profiling


def _why_nothing_is_profiled(loop: Loop, wanted: Profile) -> str | None:
    if wanted.tool is None:
        asked = any(config.use_pytorch_profiler for config in loop.configs("profiling"))
        return "--use-pytorch-profiler needs --profile" if asked else None
    steps, world_size = wanted.steps, torch.distributed.get_world_size()
    first, last = loop.steps_done() + 1, loop.setting("train", "train_iters")
    if max(steps.start, first) > min(steps.stop - 1, last):
        return (
            f"the profile steps are iterations {steps.start}-{steps.stop - 1}, and this run "
            f"does {first}-{last}"
        )
    if wanted.ranks and not set(wanted.ranks) & set(range(world_size)):
        return f"--profile-ranks names none of this job's {world_size} ranks"
    return None


@contextlib.contextmanager
def _profiling(loop: Loop) -> Iterator[None]:
    wanted = loop.profile()
    if wanted.tool and not wanted.steps:
        flags = f"--profile-step-end ({wanted.steps.stop - 1}) is not above --profile-step-start"
        if wanted.tool == "torch":
            console.stop(UsageError(f"{flags} ({wanted.steps.start - 1})"))
        # Upstream then lets nsys run to the end of the job, and job scripts may count on it.
        console.say(f"{flags}, so the capture will not stop")
    elif why := _why_nothing_is_profiled(loop, wanted):
        console.say(f"nothing will be profiled: {why}")
    if wanted.on_this_rank and wanted.steps:
        with hiding.profiler_hidden(), profiling(wanted):
            yield
    else:
        yield


PATCH = Patch(
    name="profiler",
    reason="--profile records the wrong steps, and none after a resume or an early end.",
    swaps=(*hiding.SWAPS, *(loop.while_training(_profiling) for loop in (MEGATRON_LM, BRIDGE))),
    requires=("phases",),
    needs_loop=True,
    fixed_once_training=True,
)
