"""Steps made by hand, for a recorder in this process."""

import contextlib
import json

from megatron.hotpath.formats.phases import PHASES, Phase
from megatron.hotpath.formats.record import Start
from megatron.hotpath.job.monitors.record.recorder import Recorder
from megatron.hotpath.job.step import phases

FILE = "rank-00000.jsonl"


@contextlib.contextmanager
def recording(folder, *args, stages=1):
    start = Start(time=0, first_step=1, rank=0, world_size=1, stages=stages)
    recorder = Recorder(folder, start, *args)
    phases.add(recorder)
    phases.step = 0
    try:
        yield recorder
    finally:
        phases.remove(recorder)
        recorder.close()


@contextlib.contextmanager
def within(phase):
    phases.enter(phase)
    try:
        yield
    finally:
        phases.leave(phase)


@contextlib.contextmanager
def step(machine=None):
    phases.step += 1
    with within(Phase.ITERATION), within(Phase.TRAIN_STEP):
        yield
        with within(Phase.OPTIMIZER):
            if machine:
                machine.host += 1


def lines(folder):
    return [json.loads(line) for line in (folder / FILE).read_text().splitlines()[1:]]


def ms(microseconds):
    return {name: us / 1000 for name, us in zip(PHASES, microseconds, strict=True) if us}
