"""pretrain_gpt.py with faults, as a user's code would have them.

FAULTS is JSON: {name: [rank, first step, last step]}. Each rank leaves planted-RANK.json, with
the milliseconds that each of its faults really took in each step.
"""

import atexit
import collections
import gc
import json
import os
import time
from pathlib import Path

from megatron import hotpath
from megatron.hotpath.gpt import main
from tests.step_number import step as step_number

SECONDS = float(os.environ.get("FAULT_SECONDS", 0.2))  # each time a fault strikes
RANK = int(os.environ["RANK"])
FAULTS = json.loads(os.environ["FAULTS"])
BLOB = Path(f"blob-{RANK}")
planted = collections.defaultdict(collections.Counter)


def sleep():
    time.sleep(SECONDS)


def read_a_file():
    end = time.perf_counter() + SECONDS
    while time.perf_counter() < end:
        BLOB.read_bytes()


def strike(name, action):
    rank, first, last = FAULTS.get(name, (None, 0, 0))
    step = step_number()
    if rank == RANK and first <= step <= last:
        began = time.perf_counter()
        action()
        planted[name][step] += 1000 * (time.perf_counter() - began)


def in_backward(_gradient):
    strike("sleep", sleep)
    strike("read", read_a_file)


def plant():
    from megatron.core.datasets.gpt_dataset import GPTDataset
    from megatron.core.models.gpt import GPTModel

    def forward(*args, _original=GPTModel.forward, **kwargs):
        strike("heavy", sleep)
        strike("gc", gc.collect)
        output = _original(*args, **kwargs)
        if output.requires_grad:
            output.register_hook(in_backward)
        return output

    def get_item(*args, _original=GPTDataset.__getitem__):
        strike("loader", lambda: time.sleep(SECONDS / 2))
        return _original(*args)

    GPTModel.forward, GPTDataset.__getitem__ = forward, get_item


def record_as_on_a_gpu():
    """The GPU's path through the recorder, on the CPU mode's stand-in events."""
    import torch

    from megatron.hotpath.job.monitors.record import recorder
    from megatron.hotpath.job.step import clock

    recorder.SAMPLE_EVERY = 5  # so that a short job has some samples
    clock.device_clock = lambda: clock.DeviceClock(torch.cuda)


if __name__ == "__main__":
    BLOB.write_bytes(bytes(1 << 20))
    atexit.register(lambda: Path(f"planted-{RANK}.json").write_text(json.dumps(planted)))
    hotpath.install()
    plant()
    if os.environ.get("AS_ON_A_GPU"):
        record_as_on_a_gpu()
    main()
