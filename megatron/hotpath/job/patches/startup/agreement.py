"""Keeps the same patches on all ranks, since their collectives would not match otherwise.

Ranks that were started with different patches stop. A patch that steps aside on one rank, because
a script replaced a function only there, steps aside on all.

The ranks compare through the process group's store. A collective would not work: a rank that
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
from megatron.hotpath.engine import State, Status, banner, current
from megatron.hotpath.job.step import stacks

_SHOWN = 3  # how many differences the message lists
_LINGER_SECONDS = 10

stacks.declare(__file__, stacks.Role.WAITS)

_compared: weakref.WeakSet[Any] = weakref.WeakSet()  # an in-process restart makes a new group
_expecting_a_barrier = False


def _setting(status: Status) -> str:
    if status.patch.name in settings.current.enable:
        return "enabled"
    aside = current.engine and status.patch.name in current.engine.aside
    return "on" if aside or status.state is State.APPLIED else "off"


def _own_facts() -> dict[str, str]:
    chosen = settings.current
    audit = chosen.audit_steps
    return {
        "hotpath": __version__,
        "Megatron Core": cores.imported().version.partition("+")[0],
        **{status.patch.name: _setting(status) for status in current.statuses()},
        "--hotpath-audit-steps": f"{audit[0]}-{audit[-1]}" if audit else "unset",
        "--timers-interval": str(chosen.timers_interval or "unset"),
    }


def shared_store() -> Any:
    """Return the store that the ranks share, or None for one rank or a fake process group."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    store = inner = dist.distributed_c10d._get_default_store()
    while isinstance(inner, dist.PrefixStore):
        inner = inner.underlying_store
    shared = isinstance(inner, dist.TCPStore | dist.FileStore)
    return dist.PrefixStore("hotpath", store) if shared else None


def restarts() -> str:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


def share_edits() -> None:
    """Step aside for the functions that differ on any rank. All ranks must call this."""
    engine, store = current.engine, shared_store()
    if engine is None or store is None:
        return
    key, world = f"{restarts()}/edited", dist.get_world_size()
    for target in engine.edited:
        if store.add(f"{key}/{target}", 1) == 1:  # the first rank to see it
            store.append(key, f"{target} ")
    meeting, place = divmod(store.add(f"{key}/arrived", 1) - 1, world)
    if place == world - 1:  # the last to arrive lets the others' `get` return
        store.append(key, " ")
        store.set(f"{key}/{meeting}", store.get(key))
    engine.step_aside_for(store.get(f"{key}/{meeting}").decode().split())
    banner.print_changes()


def _until(done: Callable[[], bool], seconds: float) -> None:
    deadline, pause = time.monotonic() + seconds, 0.01
    while not done() and time.monotonic() < deadline:
        time.sleep(pause := min(2 * pause, 2))


def _digests(store: Any) -> dict[int, str]:
    """Return each rank's digest. torchrun keeps its store over a restart, so the last one wins."""
    entries = (entry.partition(":") for entry in store.get("ranks").decode().split())
    return {int(rank): digest for rank, _, digest in entries}


def _difference(store: Any, digests: dict[int, str]) -> str | None:
    if silent := set(range(dist.get_world_size())) - digests.keys():
        return f"{name_numbers('rank', silent)} started without hotpath, or with an older one"
    groups = collections.defaultdict(list)
    for rank in sorted(digests):
        groups[digests[rank]].append(rank)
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
    """Publish this rank's patches before the block, and compare with the others' after it.

    If `all_meet` in the block, a rank that has published nothing by then runs without hotpath.
    """
    if (store := shared_store()) is None or dist.group.WORLD in _compared:
        yield
        return
    _compared.add(dist.group.WORLD)
    facts, world = json.dumps(_own_facts()), dist.get_world_size()
    digest = hashlib.blake2b(facts.encode(), digest_size=4).hexdigest()
    attempt = restarts()
    store.set(digest, facts)
    store.append("ranks", f"{dist.get_rank()}:{digest} ")
    store.add(f"{attempt}/{digest}", 1)
    yield
    if store.add(f"{attempt}/{digest}", 0) != world:  # spares each rank reading the whole list
        _stop_if_they_differ(store, all_meet)
    share_edits()


def _stop_if_they_differ(store: Any, all_meet: bool) -> None:
    attempt, world = restarts(), dist.get_world_size()
    _until(lambda: len(_digests(store)) >= world, 0 if all_meet else store.timeout.total_seconds())
    digests = _digests(store)
    if difference := _difference(store, digests):
        # Rank 0 may be serving the store, and must stay until the others have read it.
        with contextlib.suppress(dist.DistError):
            store.add(f"{attempt}/read", 1)
            _until(lambda: store.add(f"{attempt}/read", 0) >= len(digests), _LINGER_SECONDS)
        console.stop(UsageError(f"the ranks differ, and the job would hang: {difference}"))


def compare() -> None:
    if not _expecting_a_barrier:
        with _comparing(all_meet=False):
            pass


@contextlib.contextmanager
def at_the_first_barrier() -> Iterator[None]:
    """Compare the ranks at the block's first barrier, or at its end if it has none."""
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
