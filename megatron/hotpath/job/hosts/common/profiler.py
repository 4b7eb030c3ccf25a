"""`--profile` captures the steps it names.

Upstream's torch profiler counts steps from the start of the process and runs one early, so it
misses its window after a resume, or crashes. It writes nothing if the run ends first, and makes a
folder called `None`. Its nsys capture starts only on equality with the first step.

That code is inline in the training loop. Each host shows its loop that profiling is off, and we run
the profilers from the phases. The real settings, which checkpoints hold, are never touched.
"""

import contextlib
from collections.abc import Iterator

import torch

from megatron.hotpath.base import console
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job.hosts.common import loop
from megatron.hotpath.job.hosts.host import Host
from megatron.hotpath.job.recording.profiling import Profile, profiling


def _why_nothing_is_profiled(host: Host, wanted: Profile) -> str | None:
    if wanted.tool is None:
        asked = any(holder.use_pytorch_profiler for holder in host.holders("profiling"))
        return "--use-pytorch-profiler needs --profile" if asked else None
    steps, world_size = wanted.steps, torch.distributed.get_world_size()
    first, last = host.steps_done() + 1, host.setting("train", "train_iters")
    if max(steps.start, first) > min(steps.stop - 1, last):
        return (
            f"the profile steps are iterations {steps.start}-{steps.stop - 1}, and this run "
            f"does {first}-{last}"
        )
    if wanted.ranks and not set(wanted.ranks) & set(range(world_size)):
        return f"--profile-ranks names none of this job's {world_size} ranks"
    return None


@contextlib.contextmanager
def _profiling(host: Host) -> Iterator[None]:
    wanted = host.profile()
    if wanted.tool and not wanted.steps:
        flags = f"--profile-step-end ({wanted.steps.stop - 1}) is not above --profile-step-start"
        if wanted.tool == "torch":
            console.stop(UsageError(f"{flags} ({wanted.steps.start - 1})"))
        # Upstream then lets nsys run to the end of the job, and job scripts may count on it.
        console.say(f"{flags}, so the capture will not stop")
    elif why := _why_nothing_is_profiled(host, wanted):
        console.say(f"nothing will be profiled: {why}")
    if wanted.on_this_rank and wanted.steps:
        with host.profiler_taken_over(), profiling(wanted):
            yield
    else:
        yield


def swaps(host: Host) -> tuple[Swap, ...]:
    return (loop.around_training(host, _profiling),)


PATCH = Patch(
    name="profiler",
    reason="--profile records the wrong steps, and none after a resume or an early end.",
    swaps=(),
    requires=("phases",),
)
