"""This rank's collectives and transfers: torch's flight recorder, and what that leaves out."""

import os
import pickle

import msgspec
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from megatron.hotpath.formats import collectives
from megatron.hotpath.formats.collectives import Calls, Dump, Entry
from megatron.hotpath.job.recording.watch import transfers

_SIZE = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


def turn_the_recorder_on() -> None:
    """Recent versions of torch do so themselves. This must come before the first group."""
    if not any(name in os.environ for name in _SIZE):
        os.environ[_SIZE[0]] = str(transfers.KEPT)


def _recorded(only_active: bool) -> list[Entry]:
    entries = []
    for name in ("_dump_nccl_trace", "_dump_fr_trace"):
        if dump := getattr(c10d, name, None):
            # Stacks only for the unfinished: all would hold the GIL for a second.
            data = pickle.loads(dump(True, only_active, only_active))  # our own process's
            entries += msgspec.convert(data, Dump, strict=False).entries
    return entries


def now() -> Calls | None:
    if not dist.is_initialized() or not (entries := _recorded(only_active=False)):
        return None
    active = {(e.time_created_ns, e.profiling_name): e.frames for e in _recorded(only_active=True)}
    for entry in entries:
        entry.frames = active.get((entry.time_created_ns, entry.profiling_name), [])

    oldest = min(entry.time_created_ns for entry in entries)
    begun, works = list(transfers.begun), list(transfers.works)
    done = [True] * (len(begun) - len(works)) + [work.is_completed() for work in works]
    entries += [
        Entry(group, name, is_p2p=True, retired=retired, time_created_ns=when)
        for (when, group, name), retired in zip(begun, done, strict=False)
        if when > oldest
    ]
    entries.sort(key=lambda entry: entry.time_created_ns)

    known = dict(dist.distributed_c10d._world.pg_group_ranks)
    groups = {
        group: ranks for group, ranks in known.items() if isinstance(group, dist.ProcessGroup)
    }
    return collectives.summarise(
        Dump("", entries),
        {group.group_name: list(ranks) for group, ranks in groups.items()},
        {group.group_name: group.group_desc for group in groups},
    )
