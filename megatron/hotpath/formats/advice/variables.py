"""The variables that stop overlap or slow communication, as remedies that unset them."""

from collections.abc import Sequence
from dataclasses import replace

from megatron.hotpath.formats.advice import rules
from megatron.hotpath.formats.advice.names import Changes
from megatron.hotpath.formats.advice.remedy import Condition, Remedy
from megatron.hotpath.formats.advice.setup import Setup

_ON = ("1", "true", "t", "yes", "y")
_LOCAL = ("loc", "0")


def _unset(
    effect: str,
    applies: Sequence[Condition] = (),
    conflicts: Sequence[Condition] = (),
    **harmful: Sequence[str],
) -> Remedy:
    """Return a remedy that takes away each variable that has one of its `harmful` values."""

    def changes(setup: Setup) -> Changes:
        return {name: None for name in harmful if str(setup.get(name)).lower() in harmful[name]}

    def words(setup: Setup) -> str:
        found = " and ".join(f"{name}={setup.get(name)}" for name in changes(setup))
        return f"take {found} out of the job's environment: {effect}"

    return Remedy(words, changes, [rules.on_gpu, *applies], conflicts)


def _on_several_nodes(setup: Setup) -> bool:
    return setup.nodes > 1


def _shares_a_node(setup: Setup) -> bool:
    return setup.world_size > setup.nodes


BLOCKING_LAUNCHES = _unset(
    "it makes the host wait for every kernel, so nothing overlaps", CUDA_LAUNCH_BLOCKING=["1"]
)
BLOCKING_COLLECTIVES = _unset(
    "it makes the host wait for collectives, so the GPU runs out of work",
    TORCH_NCCL_BLOCKING_WAIT=_ON,
    NCCL_BLOCKING_WAIT=_ON,
    TORCH_DISTRIBUTED_DEBUG=["detail"],
)
ONE_CONNECTION = _unset(
    "it puts all of a GPU's streams in one queue, where a collective can hold up the computation "
    "that should hide it. Megatron needs it only for tensor or context parallelism before "
    "Blackwell",
    conflicts=[rules.needs_one_connection],
    CUDA_DEVICE_MAX_CONNECTIONS=["1"],
)
ONE_CONNECTION = replace(
    ONE_CONNECTION,
    proviso=lambda setup: ". If the framework sets it by default, set it to 8 instead",
)
TIMED_COLLECTIVES = _unset(
    "with the single queue that this job needs, the events that time a collective end all overlap",
    applies=[rules.equals("CUDA_DEVICE_MAX_CONNECTIONS", "1"), rules.needs_one_connection],
    TORCH_NCCL_ENABLE_TIMING=_ON,
)
SLOW_IN_A_NODE = _unset(
    "it keeps a node's GPUs off their fast links, so keep it only if those are broken",
    applies=[_shares_a_node],
    NCCL_P2P_DISABLE=["1"],
    NCCL_P2P_LEVEL=_LOCAL,
)
SLOW_BETWEEN_NODES = _unset(
    "it keeps NCCL off the fast path between nodes, so keep it only if the cluster has none",
    applies=[_on_several_nodes],
    NCCL_IB_DISABLE=["1"],
    NCCL_NET=["socket"],
    NCCL_NET_GDR_LEVEL=_LOCAL,
)

SLOW_THE_HOST = (BLOCKING_LAUNCHES, BLOCKING_COLLECTIVES)
SLOW_THE_LINKS = (SLOW_IN_A_NODE, SLOW_BETWEEN_NODES)
SHARE_A_QUEUE = (ONE_CONNECTION, TIMED_COLLECTIVES)
