"""Run each stage of the benchmark on the ranks of a torchrun job, or in this process alone.

All ranks wait for each stage to end, and an expected error on one rank is raised on all of them.
"""

import os
import pickle
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

from megatron.hotpath.base.errors import HotpathError, UsageError
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.storage.machine import kernel_id

_CONNECT = timedelta(minutes=10)
_WAIT = timedelta(days=7)  # for a slow rank's epoch. A dead rank closes its sockets at once.


class SharedError(HotpathError):
    """An error that every rank raises at the same point, so that rank 0 alone can report it."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


@dataclass(frozen=True)
class Node:
    index: int
    hostname: str
    kernel: str  # nodes with the same value share a page cache
    ranks: tuple[int, ...]  # the first is the node's leader, which does the work for the node


class _Membership(NamedTuple):
    rank: int
    size: int
    group: Any  # None for a single process


class Cluster:
    def __init__(self) -> None:
        self.rank, self.size, self._group = _connect()
        me = (os.environ.get("GROUP_RANK"), socket.gethostname(), kernel_id())
        members: dict[tuple[str | None, str, str], list[int]] = {}
        for rank, identity in enumerate(self.gather(me)):
            members.setdefault(identity, []).append(rank)
        self.nodes = [
            Node(index, hostname, kernel, tuple(ranks))
            for index, ((_, hostname, kernel), ranks) in enumerate(members.items())
        ]
        self.node = next(node for node in self.nodes if self.rank in node.ranks)
        self.is_leader = self.rank == self.node.ranks[0]

    def close(self) -> None:
        """Destroy the process group, which joins gloo's threads.

        A gloo thread that frees a tensor while Python exits would abort the process.
        """
        self._group = None

    def on_all[T](self, work: Callable[[], T]) -> list[T]:
        """Call `work` on every rank, and return the results by rank."""
        return self._run(work, True)

    def on_first[T](self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0, and return its result on every rank."""
        result: T = self._run(work, self.rank == 0)[0]
        return result

    def on_leaders[T](self, work: Callable[[], T]) -> list[T]:
        """Call `work` on the first rank of each node, and return the results by node.

        Nodes that share a kernel take turns, because they share its page cache.
        """
        sharing: dict[str, list[Node]] = {}
        for node in self.nodes:
            sharing.setdefault(node.kernel, []).append(node)
        turn_of = {node: turn for nodes in sharing.values() for turn, node in enumerate(nodes)}
        turns = [
            self._run(work, self.is_leader and turn_of[self.node] == turn)
            for turn in range(max(turn_of.values()) + 1)
        ]
        return [turns[turn_of[node]][node.ranks[0]] for node in self.nodes]

    def gather(self, value: Any = None) -> list[Any]:
        """Return every rank's `value`. With no value, this serves as a barrier."""
        if self._group is None:
            return [value]
        data = pickle.dumps(value)
        try:
            lengths = self._gather_bytes(len(data).to_bytes(8))
            padded = self._gather_bytes(data.ljust(max(map(int.from_bytes, lengths))))
        except RuntimeError as error:
            raise HotpathError(f"rank {self.rank} lost another rank: {error}") from None
        return [pickle.loads(item) for item in padded]

    def _gather_bytes(self, data: bytes) -> list[bytes]:
        import torch

        mine = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        everyone = [torch.empty_like(mine) for _ in range(self.size)]
        self._group.allgather([everyone], [mine]).wait()
        return [tensor.numpy().tobytes() for tensor in everyone]

    def _run(self, work: Callable[[], Any], here: bool) -> list[Any]:
        """Call `work` if `here`, and gather the results. Raise `SharedError` if any rank failed."""
        try:
            outcome = work() if here else None
        except (HotpathError, OSError) as error:
            outcome = error if isinstance(error, HotpathError) else HotpathError(str(error))
        outcomes = self.gather(outcome)
        if errors := [outcome for outcome in outcomes if isinstance(outcome, HotpathError)]:
            message = str(errors[0])
            if len(self.nodes) > 1:
                ranks = {rank for rank, outcome in enumerate(outcomes) if str(outcome) == message}
                nodes = [node for node in self.nodes if ranks.intersection(node.ranks)]
                message += f", on {name_nodes(nodes)}"
            raise SharedError(message, errors[0].exit_code)
        return outcomes


def name_nodes(nodes: list[Node]) -> str:
    """Return text such as `nodes 0-1 (gpu01, gpu02)`."""
    hostnames = list(dict.fromkeys(node.hostname for node in nodes))
    names = ", ".join(hostnames[:3]) + (", ..." if hostnames[3:] else "")
    return f"{name_numbers('node', [node.index for node in nodes])} ({names})"


def _connect() -> _Membership:
    if os.environ.get("WORLD_SIZE", "1") == "1":
        if "WORLD_SIZE" not in os.environ and os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
            raise UsageError(
                "these tasks would each run alone and evict each other's reads: "
                "start them as `torchrun ... -m megatron.hotpath storage`"
            )
        return _Membership(0, 1, None)
    import torch.distributed as dist

    # Do not create the default group. If there is one, Megatron's dataset builder waits at barriers
    # of its own, where the other ranks would hang if rank 0 failed.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=_CONNECT))
        store = dist.PrefixStore(f"hotpath-storage/{attempt}", store)
        # Count the ranks first: gloo would wait as long as _WAIT for one that never starts.
        if store.add("arrived", 1) == size:
            store.set("complete", "")
        store.wait(["complete"], _CONNECT)
        return _Membership(rank, size, dist.ProcessGroupGloo(store, rank, size, _WAIT))
    except ValueError as error:
        raise UsageError(f"WORLD_SIZE is set, but not by torchrun: {error}") from None
    except RuntimeError as error:
        raise HotpathError(f"the ranks could not connect: {error}") from None
