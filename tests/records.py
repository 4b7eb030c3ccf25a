"""Simulated step records. Ranks wait for each other in a pipeline, and then in gradient sync."""

import collections
import functools
import random

import msgspec

from megatron.hotpath.formats.phases import PHASES
from megatron.hotpath.formats.record import (
    COUNTS,
    COUNTS_OF_FORMAT_1,
    COUNTS_OF_FORMAT_2,
    FORMAT,
    Counts,
    Passes,
    Start,
    Step,
    file_name,
)

HEALTHY_MS = {"data": 1, "forward": 300, "backward": 600, "optimizer": 30, "logging": 1}
TRANSFER_MS = 5


def one_f_one_b(passes):
    """How long each stage takes, from [stage][direction][microbatch]. Not the product's replay."""
    stages, count = len(passes), len(passes[0][0])

    def turns(stage):
        ahead = min(stages - 1 - stage, count)
        steady = [turn for m in range(count - ahead) for turn in ((0, m + ahead), (1, m))]
        return (
            [(0, m) for m in range(ahead)]
            + steady
            + [(1, m) for m in range(count)[count - ahead :]]
        )

    @functools.cache
    def end(stage, back, m):
        at, source = turns(stage).index((back, m)), stage + (1 if back else -1)
        free = end(stage, *turns(stage)[at - 1]) if at else 0
        ready = end(source, back, m) if 0 <= source < stages else 0
        return max(free, ready) + passes[stage][back][m]

    return [end(stage, 1, count - 1) for stage in range(stages)]


def write(
    folder,
    fault=lambda rank, step: {},
    *,
    ranks=4,
    steps=range(1, 43),
    stages=1,
    tensor=1,
    microbatches=8,
    gpu=True,
    noise=0.003,
    seed=0,
    time=0.0,
    version=FORMAT,
    start=None,
):
    """Append one attempt. `fault` returns extra milliseconds by phase, and counts by name.

    It may also give `host_forward`, which the GPU does not see, and `first_microbatch`, by which
    that one's forward pass is longer at the cost of the others. `start` overrides fields,
    and may be a function of the rank.
    """
    folder.mkdir(parents=True, exist_ok=True)
    dice, lanes = random.Random(seed), ranks // stages
    names = {1: COUNTS_OF_FORMAT_1, 2: COUNTS_OF_FORMAT_2}.get(version, COUNTS)
    shared = {"format": version, "time": time, "first_step": steps.start, "world_size": ranks}
    shared |= {"stages": stages, "hostname": "node", "counts": names}
    if version > 1:
        shared |= {"settings": {"train_iters": steps[-1] if steps else 0}, "layers": 8}
    entries = [
        [
            Start(
                rank=rank,
                stage=rank // lanes,
                tensor_rank=rank % tensor,
                tensor_group=rank - rank % tensor,
                **shared | (start(rank) if callable(start) else start or {}),
            )
        ]
        for rank in range(ranks)
    ]
    for step in steps:
        figures = [collections.Counter(fault(rank, step)) for rank in range(ranks)]
        passes = []
        for own in figures:
            own.update({name: ms * dice.gauss(1, noise) for name, ms in HEALTHY_MS.items()})
            count, first = own.setdefault("microbatches", microbatches), own["first_microbatch"]
            forward = [(own["forward"] - first) / count + first * (m == 0) for m in range(count)]
            passes.append([forward, [own["backward"] / count] * count])
        for lane in range(lanes):
            for own, end in zip(
                figures[lane::lanes], one_f_one_b(passes[lane::lanes]), strict=True
            ):
                own["pipeline"] = max(0, end - own["forward"] - own["backward"])
        spent = [{p: int(1000 * own[p]) for p in PHASES} for own in figures]
        slowest = max(sum(us.values()) for us in spent) + 1000 * TRANSFER_MS
        time += slowest / 1e6
        for rank, (us, own) in enumerate(zip(spent, figures, strict=True)):
            us["grad_sync"] += slowest - sum(us.values())
            waits = tuple(us[p] * (p in ("pipeline", "grad_sync")) for p in PHASES)
            host = us | {"forward": us["forward"] + 1000 * own["host_forward"]}
            counts = Counts(**{name: own[name] for name in names})[: len(names)]
            entry = Step(step, time, tuple(host.values()), waits, counts)
            if gpu:
                entry.device_us, entry.device_wait_us = tuple(us.values()), waits
            if version > 1:
                entry.forward, entry.backward = (
                    Passes([int(1000 * ms) for ms in each]) for each in passes[rank]
                )
                entry.watched = "audit" * own["watched"]
            entries[rank].append(entry)
    for rank, lines in enumerate(entries):
        with open(folder / file_name(rank), "ab") as file:
            file.write(msgspec.json.Encoder().encode_lines(lines))
    return folder


def on(ranks, steps=range(10**9), **extra):
    """A fault of those ranks, in those steps."""
    return lambda rank, step: extra if rank in ranks and step in steps else {}


def both(*faults):
    def together(*cell):
        total = collections.Counter()
        for fault in faults:
            total.update(fault(*cell))
        return total

    return together
