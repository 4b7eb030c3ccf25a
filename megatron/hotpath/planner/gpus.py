"""The GPUs that a plan can name, and the memory on them that is not torch's."""

from typing import NamedTuple

GIB = 2**30


class Gpu(NamedTuple):
    memory_gib: float  # as torch reports it, rounded down
    capability: int


GPUS = {
    "a100": Gpu(79.1, 80),
    "h100": Gpu(79.1, 90),
    "h200": Gpu(139.7, 90),
    "b200": Gpu(178.3, 100),
    "gb200": Gpu(184.0, 100),
    "b300": Gpu(267.6, 103),
}
DEFAULT = "b200"

# These follow NCCL's issues 964 and 1685 on GitHub. Nothing simulates them.
CONTEXT_GIB = 1.0
COMMUNICATOR_GIB = 0.5
EXPERT_PEER_GIB = 0.4  # an all-to-all connects to every peer
_MOST_EXPERT_PEERS = 7  # peers on other nodes share their buffers


def allowance(communicators: int, expert_ranks: int) -> int:
    """Return the bytes to set aside for the CUDA context and NCCL's buffers."""
    peers = min(expert_ranks - 1, _MOST_EXPERT_PEERS)
    return round((CONTEXT_GIB + COMMUNICATOR_GIB * communicators + EXPERT_PEER_GIB * peers) * GIB)
