"""Simulated step records: ranks in lockstep, each waiting in gradient sync for the slowest."""

import collections
import random

import msgspec

from megatron.hotpath.formats.phases import PHASES
from megatron.hotpath.formats.record import Counts, Spent, Start, Step, file_name

HEALTHY_MS = {"data": 1, "forward": 300, "backward": 600, "optimizer": 30, "logging": 1}


def write(
    folder,
    fault=lambda rank, step: {},
    *,
    ranks=4,
    steps=range(1, 43),
    stages=1,
    tensor=1,
    gpu=True,
    noise=0.003,
    seed=0,
    time=0.0,
    hostname="node",
):
    """Append one attempt. `fault` returns extra milliseconds by phase, and counts by name."""
    folder.mkdir(parents=True, exist_ok=True)
    dice = random.Random(seed)
    entries = [
        [
            Start(
                time=time,
                first_step=steps.start,
                rank=rank,
                world_size=ranks,
                stage=rank * stages // ranks,
                stages=stages,
                tensor_rank=rank % tensor,
                tensor_group=rank - rank % tensor,
                hostname=hostname,
            )
        ]
        for rank in range(ranks)
    ]
    for step in steps:
        figures = [collections.Counter(fault(rank, step)) for rank in range(ranks)]
        for own in figures:
            own.update({name: ms * dice.gauss(1, noise) for name, ms in HEALTHY_MS.items()})
        spent = [{p: int(1000 * own.pop(p, 0)) for p in PHASES} for own in figures]
        slowest = max(sum(us.values()) for us in spent)
        for rank, us in enumerate(spent):
            waits = Spent(grad_sync=slowest - sum(us.values()) + us["grad_sync"] + 5000)
            phases = Spent(**us | {"grad_sync": waits.grad_sync})
            counts = Counts(**{"microbatches": 8, **figures[rank]})
            device = (phases, waits) if gpu else ()
            entries[rank].append(Step(step, time + step, phases, waits, counts, *device))
    for rank, lines in enumerate(entries):
        with open(folder / file_name(rank), "ab") as file:
            file.write(msgspec.json.Encoder().encode_lines(lines))
    return folder


def on(ranks, steps=range(10**9), **extra):
    """A fault of those ranks, in those steps."""
    return lambda rank, step: extra if rank in ranks and step in steps else {}


def both(*faults):
    return lambda *cell: sum((collections.Counter(f(*cell)) for f in faults), collections.Counter())
