"""A loop on Megatron Core, made known to hotpath by nothing but its step function."""

import os
import sys
import time

from megatron.hotpath.job.patches import cpu

cpu.prepare()

import torch  # noqa: E402

from megatron import hotpath  # noqa: E402
from megatron.hotpath.job import loops  # noqa: E402
from megatron.hotpath.job.loops.loop import Functions  # noqa: E402


def step(number, weight, optimizer):
    if os.environ.get("PLANT") == f"hang in {number} on {torch.distributed.get_rank()}":
        time.sleep(600)
    if os.environ.get("PLANT") == f"error in {number} on {torch.distributed.get_rank()}":
        raise LookupError("planted")
    os.stat(__file__)
    time.sleep(0.02)
    optimizer.zero_grad()
    (loss := (weight - torch.distributed.get_rank()).square().sum()).backward()
    torch.distributed.all_reduce(weight.grad)
    optimizer.step()
    print("loss", loss.item())


here = "__main__:step"
loops.LOOPS.append(loops.Loop("The smallest loop", Functions(step_begins=here, step_ends=here)))
hotpath.install()

from megatron.core import parallel_state  # noqa: E402

assert len(sys.argv) == 1
torch.distributed.init_process_group("gloo")
parallel_state.initialize_model_parallel()
weight = torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
for number in range(1, 13):
    step(number, weight, optimizer)
