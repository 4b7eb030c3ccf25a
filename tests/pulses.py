"""Simulated heartbeats: a job of any size in which most ranks wait in one all-reduce."""

import os
import time

from megatron.hotpath.formats import pulse
from megatron.hotpath.formats.collectives import Group, PendingCall, RankCollectives
from megatron.hotpath.formats.pulse import Heartbeat, StallSnapshot
from megatron.hotpath.job.monitors.watchdog.files import encode

OUTER = [f"/opt/megatron/training/training.py:{100 + n} in level_{n}" for n in range(40)]
WAITING = [*OUTER, "/opt/site-packages/torch/distributed/distributed_c10d.py:1 in all_reduce"]
ASLEEP = [*OUTER, "/project/model.py:7 in doze"]


def one(rank, ranks=4, *, waits=True, idle=20, **more):
    """Return a rank's heartbeat. A rank that `waits` has begun collective 8; others have done 7."""
    groups = {"0": Group("default_pg", 7 + waits)}
    groups |= {f"{n}-{rank // 8}": Group(f"GROUP_{n}", 5, "all_gather #5") for n in range(20)}
    stack = WAITING if waits else ASLEEP
    calls = RankCollectives(groups, [PendingCall("0", "all_reduce", 8, "[1]", stack=stack)] * waits)
    facts = {
        "attempt": "1",
        "rank": rank,
        "world_size": ranks,
        "hostname": f"node-{rank // 8}",
        "pid": 1,
        "started": 1000.0,
        "time": time.time(),
        "joined": True,
        "step": 12,
        "steps_done": 11,
        "step_seconds": 0.5,
        "phase": "gate" if waits else "forward",
        "ordinary": True,
        "idle_seconds": idle,
        "quiet_seconds": idle,
        "limit_seconds": 15,
        "waiting": waits,
        "stack": stack,
        "stall": StallSnapshot({"MainThread": stack}, [], calls) if idle > 10 else None,
    }
    return Heartbeat(**facts | more)


def write(folder, heartbeats):
    (folder / pulse.FOLDER).mkdir(parents=True, exist_ok=True)
    for each in heartbeats:
        path = pulse.file_of(folder / pulse.FOLDER, each.rank, "pulse")
        path.write_bytes(encode(each))
        os.utime(path, (each.time, each.time))
    return folder
