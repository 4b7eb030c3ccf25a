"""Our GPT script, in which rank 1 or its loader worker leaks, and is then killed.

SIGKILL stands in for the kernel, and the folder `root` for its files.
"""

import os
import signal
import time
from pathlib import Path

from megatron import hotpath

hotpath.install()

from megatron.core.datasets.gpt_dataset import GPTDataset  # noqa: E402

from megatron.hotpath.gpt import main, pretraining  # noqa: E402
from megatron.hotpath.job.step import host_gauge, phases  # noqa: E402

PLANT, GUILTY = os.environ["PLANT"], os.environ["RANK"] == "1"
LAST_STEP = 30
kept = {}
plain_forward, plain_sample = pretraining.forward_step, GPTDataset.__getitem__
host_gauge.ROOT = Path("root").absolute()


def kill_for_memory():
    Path("root/sys/fs/cgroup/job/memory.events").write_text("oom 1\noom_kill 1\n")
    os.kill(os.getpid(), signal.SIGKILL)


def sample(self, index):
    if GUILTY and PLANT != "rank":
        kept[index] = b"x" * (2 << 20)  # a rank reads four samples in a step
        if PLANT == "dying_worker" and len(kept) == 4 * LAST_STEP:
            kill_for_memory()
    return plain_sample(self, index)


def forward_step(loader, model, *rest, **options):
    time.sleep(0.05)
    if GUILTY and PLANT == "rank":
        kept[phases.step] = kept.get(phases.step) or b"x" * (8 << 20)
    if GUILTY and phases.step == LAST_STEP and PLANT != "dying_worker":
        if PLANT == "worker":
            kill_for_memory()
        os.kill(os.getpid(), signal.SIGKILL)
    return plain_forward(loader, model, *rest, **options)


pretraining.forward_step, GPTDataset.__getitem__ = forward_step, sample
main()
