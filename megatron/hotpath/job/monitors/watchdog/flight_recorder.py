"""Reads this rank's collectives from torch's flight recorder, and adds gloo's transfers."""

import os
import pickle

import msgspec
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from megatron.hotpath.formats import collectives
from megatron.hotpath.formats.collectives import Dump, Entry, RankCollectives
from megatron.hotpath.job.monitors.watchdog import gloo_transfers

_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
# Before this release, a dump could use an event that another thread had freed (pytorch PR 192232).
_SAFE_TO_DUMP = "2.14.1"


def turn_on() -> None:
    """Turn the flight recorder on. Call this before the first process group is created.

    Recent versions of torch turn it on themselves.
    """
    if torch.__version__ >= _SAFE_TO_DUMP and not any(
        name in os.environ for name in _SIZE_VARIABLES
    ):
        os.environ[_SIZE_VARIABLES[0]] = str(gloo_transfers.MAX_TRANSFERS)


def _recorded(only_active: bool) -> list[Entry]:
    entries = []
    for name in ("_dump_nccl_trace", "_dump_fr_trace"):
        if dump := getattr(c10d, name, None):
            # Ask for stacks only of unfinished calls: all of them would hold the GIL for a second.
            # This process made the pickle.
            data = pickle.loads(dump(True, only_active, only_active))
            entries += msgspec.convert(data, Dump, strict=False).entries
    return entries


def snapshot() -> RankCollectives | None:
    """Return how far this rank has got in its process groups, or None if that cannot be read."""
    if torch.__version__ < _SAFE_TO_DUMP:  # torch's version string compares as a version
        return None
    if not dist.is_initialized():
        return None
    since = gloo_transfers.groups_began_ns
    if not (entries := [e for e in _recorded(only_active=False) if e.time_created_ns >= since]):
        return None
    active = {(e.time_created_ns, e.profiling_name): e.frames for e in _recorded(only_active=True)}
    for entry in entries:
        entry.frames = active.get((entry.time_created_ns, entry.profiling_name), [])

    oldest = min(entry.time_created_ns for entry in entries)
    begun, works = list(gloo_transfers.transfers), list(gloo_transfers.transfer_works)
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
