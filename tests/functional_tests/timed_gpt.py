"""pretrain_gpt.py with a user's timers, regions, and a hook that reads a file and a gradient."""

import os
import time
from os import stat as stat_by_another_name
from pathlib import Path

import torch

from megatron import hotpath
from megatron.hotpath.gpt import main
from tests.step_number import step as step_number

RANK = int(os.environ["RANK"])
NOTES = Path(f"notes-{RANK}.txt")
SLEEP = 0.02


@hotpath.region("recursion")  # before install(), and before Megatron has timers
def recurse(depth):
    return depth and recurse(depth - 1)


def user_hook(gradient):
    with hotpath.region("in-backward"):
        if os.environ.get("STRAY_CALLS"):
            stat_by_another_name(NOTES)
            NOTES.read_text()
            gradient.sum().item()
            (torch.ones(3) + 1).sum().item()  # on the host, so no wait


def time_things(timers, step):
    timers("mine").start(barrier=RANK == 0)  # stock Megatron at level 2 would hang here
    time.sleep(SLEEP * (1 + RANK))
    timers("mine").stop()
    timers("mine").elapsed()
    if RANK == 0:
        timers("rank-0-only").start()
        timers("rank-0-only").stop()
    for level in (0, 2):
        timers(f"level-{level}", log_level=level).start()
        timers(f"level-{level}").stop()
    with hotpath.region(f"step-{step}"):
        recurse(3)
    timers.log([f"step-{step}", "rank-0-only"] if RANK == 0 else [])
    timers.log(None)


def keep_the_gpu_busy(timers):
    timers("busy").start()
    torch.cuda._sleep(100_000_000)  # cycles, so 50 ms or more
    timers("busy").stop()
    if os.environ.get("STRAY_CALLS"):
        if torch.ones((), device="cuda"):
            pass
        torch.ones(3).cuda()
        torch.cuda.current_stream().synchronize()
        torch.cuda.synchronize()
        (event := torch.Event()).record()
        event.synchronize()
        torch.ones(3).pin_memory().cuda(non_blocking=True)


def plant():
    from megatron.core.models.gpt import GPTModel

    def forward(self, *args, _original=GPTModel.forward, **kwargs):
        if os.environ.get("TIMERS"):
            time_things(self.config.timers, step_number())
        if torch.cuda.is_initialized():
            keep_the_gpu_busy(self.config.timers)
        with hotpath.region(f"forward-{step_number()}"):
            output = _original(self, *args, **kwargs)
        output.register_hook(user_hook)
        return output

    def tell(what):
        def call():
            print(f"{what} in step {step_number()}", flush=True)

        return call

    GPTModel.forward = forward
    if not torch.cuda.is_available():
        stand_in = torch.cuda.cudart()
        stand_in.cudaProfilerStart, stand_in.cudaProfilerStop = tell("nsys on"), tell("nsys off")


if __name__ == "__main__":
    NOTES.write_text("text")
    recurse(1)
    hotpath.install()
    plant()
    main()
