"""Stops a job whose ranks have different patches, since their collectives would not match.

The ranks compare notes in the process group's store. A collective would do no good: a rank that
runs without hotpath would answer it with one of Megatron's.
"""

import collections
import contextlib
import hashlib
import json
import os
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from megatron.hotpath import __version__
from megatron.hotpath.base import console, cores, settings
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.base.wrapping import shadowed
from megatron.hotpath.engine import State, current

_SHOWN = 3  # differences
_FAREWELL_SECONDS = 10

_compared: weakref.WeakSet[Any] = weakref.WeakSet()  # an in-process restart makes a new group
_expecting_a_barrier = False


def _own_facts() -> dict[str, str]:
    chosen = settings.current
    audit = chosen.audit_steps
    return {
        "hotpath": __version__,
        "Megatron Core": cores.imported()[0].partition("+")[0],
        **{s.patch.name: "on" if s.state is State.APPLIED else "off" for s in current.statuses()},
        "--hotpath-audit-steps": f"{audit[0]}-{audit[-1]}" if audit else "unset",
        "--timers-interval": str(chosen.timers_interval or "unset"),
    }


def _shared_store() -> Any:
    """None where there is nobody to compare with, as in a fake process group."""
    if not dist.is_initialized() or dist.get_world_size() == 1 or dist.group.WORLD in _compared:
        return None
    _compared.add(dist.group.WORLD)
    store = inner = dist.distributed_c10d._get_default_store()
    while isinstance(inner, dist.PrefixStore):
        inner = inner.underlying_store
    shared = isinstance(inner, dist.TCPStore | dist.FileStore)
    return dist.PrefixStore("hotpath", store) if shared else None


def _until(done: Callable[[], bool], seconds: float) -> None:
    deadline, pause = time.monotonic() + seconds, 0.01
    while not done() and time.monotonic() < deadline:
        time.sleep(pause := min(2 * pause, 2))


def _said(store: Any) -> dict[int, str]:
    """Each rank's digest. torchrun keeps its store over a restart, so a later entry counts."""
    entries = (entry.partition(":") for entry in store.get("ranks").decode().split())
    return {int(rank): digest for rank, _, digest in entries}


def _difference(store: Any, said: dict[int, str]) -> str | None:
    if silent := set(range(dist.get_world_size())) - said.keys():
        return f"{name_numbers('rank', silent)} started without hotpath, or with an older one"
    groups = collections.defaultdict(list)
    for rank in sorted(said):
        groups[said[rank]].append(rank)
    if len(groups) == 1:
        return None
    most, odd, *_ = sorted(groups, key=lambda digest: -len(groups[digest]))
    usual, theirs = (json.loads(store.get(digest)) for digest in (most, odd))
    names = [name for name in usual | theirs if usual.get(name) != theirs.get(name)]

    def listed(facts: dict[str, str]) -> str:
        return ", ".join(f"{name} {facts.get(name, 'off')}" for name in names[:_SHOWN])

    more = f" (and {len(names) - _SHOWN} more differences)" if len(names) > _SHOWN else ""
    return (
        f"{name_numbers('rank', groups[odd])} started with {listed(theirs)}, "
        f"but rank {groups[most][0]} with {listed(usual)}{more}"
    )


@contextlib.contextmanager
def _comparing(all_meet: bool) -> Iterator[None]:
    """If all ranks meet in the body, then one that has said nothing by its end never will."""
    if (store := _shared_store()) is None:
        yield
        return
    facts, world = json.dumps(_own_facts()), dist.get_world_size()
    digest = hashlib.blake2b(facts.encode(), digest_size=4).hexdigest()
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store.set(digest, facts)
    store.append("ranks", f"{dist.get_rank()}:{digest} ")
    store.add(f"{attempt}/{digest}", 1)
    yield
    if store.add(f"{attempt}/{digest}", 0) == world:  # spares each rank reading the whole list
        return
    _until(lambda: len(_said(store)) >= world, 0 if all_meet else store.timeout.total_seconds())
    said = _said(store)
    if difference := _difference(store, said):
        # Rank 0 may be serving the store, and must stay until the others have read it.
        with contextlib.suppress(dist.DistError):
            store.add(f"{attempt}/read", 1)
            _until(lambda: store.add(f"{attempt}/read", 0) >= len(said), _FAREWELL_SECONDS)
        console.stop(UsageError(f"the ranks differ, and the job would hang: {difference}"))


def compare() -> None:
    if not _expecting_a_barrier:
        with _comparing(all_meet=False):
            pass


@contextlib.contextmanager
def at_the_first_barrier() -> Iterator[None]:
    """For Megatron's start-up. If it has no barrier, the ranks compare when it ends."""
    global _expecting_a_barrier
    original = dist.barrier

    def barrier(*args: Any, **kwargs: Any) -> Any:
        of_all = not args and kwargs.keys() <= {"device_ids"}
        with _comparing(all_meet=True) if of_all else contextlib.nullcontext():
            return original(*args, **kwargs)

    _expecting_a_barrier = True
    try:
        with shadowed(dist, "barrier", barrier):
            yield
    finally:
        _expecting_a_barrier = False
    compare()
