"""Builds the record's `Start` line: this rank's place in the job, and how the job is set up."""

import enum
import importlib
import os
import platform
import re
import secrets
import socket
import sys
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megatron.hotpath import __version__
from megatron.hotpath.base import cores, launcher, numa
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.engine import current
from megatron.hotpath.formats.phases import PHASES, PHASES_OF_KNOWN_LOOPS
from megatron.hotpath.formats.record import Model, Setting, Start
from megatron.hotpath.job.loops import CORE, Loop
from megatron.hotpath.job.step import clock

# The environment variables to record. The list is fixed, since an environment holds secrets.
VARIABLES = """
    CUDA_DEVICE_MAX_CONNECTIONS CUDA_LAUNCH_BLOCKING CUDA_MODULE_LOADING OMP_NUM_THREADS
    PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF
    NCCL_ALGO NCCL_BUFFSIZE NCCL_CROSS_NIC NCCL_CUMEM_ENABLE NCCL_DEBUG NCCL_GRAPH_REGISTER
    NCCL_IB_DISABLE NCCL_IB_HCA NCCL_IB_QPS_PER_CONNECTION NCCL_MAX_NCHANNELS NCCL_MIN_NCHANNELS
    NCCL_NET NCCL_NET_GDR_LEVEL NCCL_NVLS_ENABLE NCCL_P2P_DISABLE NCCL_P2P_LEVEL
    NCCL_P2P_NET_CHUNKSIZE NCCL_PROTO NCCL_SHM_DISABLE NCCL_SOCKET_IFNAME
    TORCH_NCCL_AVOID_RECORD_STREAMS TORCH_NCCL_BLOCKING_WAIT TORCH_NCCL_HIGH_PRIORITY
    TORCH_NCCL_ENABLE_TIMING NCCL_BLOCKING_WAIT TORCH_DISTRIBUTED_DEBUG
    NVTE_ALLOW_NONDETERMINISTIC_ALGO NVTE_BWD_LAYERNORM_SM_MARGIN NVTE_FWD_LAYERNORM_SM_MARGIN
    NVTE_FLASH_ATTN NVTE_FUSED_ATTN NVTE_UNFUSED_ATTN NVTE_NORM_FWD_USE_CUDNN
""".split()

_SECTIONS = (
    *("model", "train", "optimizer", "scheduler", "ddp", "dataset", "checkpoint", "logger"),
    *("dist", "rng", "mixed_precision", "comm_overlap", "rerun_state_machine", "profiling"),
)
# A text setting is recorded only if it is Megatron's own, and both its name and its value look like
# a choice among options. That keeps out paths, addresses and keys. A fork's flags count as
# Megatron's.
_WORD = re.compile(r"[\w.,|*()\[\] +-]*")
_CHOICE = re.compile(
    r"(^|_)(type|impl|backend|granularity|method|format|style|strategy|recipe|layout|scope"
    r"|modules|mode|optimizer|normalization|function|fp8|fp4)$"
)
_SECRET = re.compile(r"secret|passw|credential|api_key|(^|_)pin$")
# Megatron keeps its progress among its settings. These names are state, and are not recorded.
_STATE = re.compile(r"(local_)?rank$|(curr_)?iteration$|consumed_|skipped_|num_floating_|_")
_LIBRARIES = {
    "megatron-bridge": "megatron.bridge",
    "torch": "torch",
    "transformer-engine": "transformer_engine",
    "flash-attn": "flash_attn",
}
_GROUPS = {
    "tensor_group": "get_tensor_model_parallel_group",
    "context_group": "get_context_parallel_group",
    "expert_group": "get_expert_tensor_and_model_parallel_group",
}


class Attempt(NamedTuple):
    start: Start
    shares_a_pass: bool  # the rank shares a tensor, context or expert group with another rank


def describe(loop: Loop) -> Attempt:
    """Return this rank's `Start` line, and whether it waits for other ranks inside a pass."""
    start = Start(
        time=time.time(),
        launched=launcher.launch_time(),
        job=launcher.attempt_name(),
        mark=secrets.randbelow(10**6),  # not `random`, whose state is in checkpoints
        first_step=loop.steps_done() + 1,
        rank=dist.get_rank(),
        world_size=dist.get_world_size(),
        hostname=socket.gethostname(),
        cpus=name_numbers("", os.sched_getaffinity(0), 64).partition(" ")[2].replace(" ", ""),
        layers=len(loop.layers()) or None,
        versions=_versions(),
        environment={name: _text(os.environ[name]) for name in VARIABLES if name in os.environ},
        loop=loop.framework,
        phases=PHASES if loop is CORE else PHASES_OF_KNOWN_LOOPS,
    )
    if loop is CORE:
        start.counts_from_1 = not CORE.is_numbered
        start.ready_us = round(1e6 * CORE.ready_seconds)
    if start.rank == 0:
        start.settings = _settings(loop)
    if clock.device_clock():
        _add_the_gpu(start)
    return Attempt(start, _add_the_groups(start, loop))


def describe_model(start: Start) -> Model:
    """Return the note on the model that a loop on Core has just trained for the first time."""
    assert CORE.trained
    own = _settings(CORE) if start.rank == 0 else {}
    return Model(
        CORE.trained.number,
        CORE.trained.shape[0],
        CORE.trained.has_value_head,
        len(CORE.model()) or 1,
        len(CORE.layers()) or None,
        {} if own == start.settings else own,
        step=CORE.step_number,
    )


def _add_the_groups(start: Start, loop: Loop) -> bool:
    """Fill in the rank's stage and groups. Return whether it shares a pass with another rank."""
    state = importlib.import_module("megatron.core.parallel_state")
    if not state.model_parallel_is_initialized():
        return False
    start.stage = state.get_pipeline_model_parallel_rank()
    start.stages = state.get_pipeline_model_parallel_world_size()
    start.tensor_rank = state.get_tensor_model_parallel_rank()
    start.pipeline_group = state.get_pipeline_model_parallel_first_rank()
    if start.stages > 1 and (chunks := loop.model())[1:]:
        config = importlib.import_module("megatron.core.utils").get_model_config(chunks[0])
        start.chunks, start.chunk_group = len(chunks), config.microbatch_group_size_per_vp_stage
    in_a_group = False
    for field, getter in _GROUPS.items():
        if field != "expert_group" or _has_experts(loop):
            members = dist.get_process_group_ranks(getattr(state, getter)())
            setattr(start, field, min(members))
            in_a_group |= len(members) > 1
    return in_a_group


def _has_experts(loop: Loop) -> bool:
    return bool(loop.setting("model", "num_moe_experts") or loop.setting("model", "num_experts"))


def _add_the_gpu(start: Start) -> None:
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    start.gpu, start.gpu_bytes = card.name, card.total_memory
    if hasattr(card, "pci_bus_id"):  # older versions of torch lack it
        start.gpu_node = numa.node_of(card.pci_domain_id, card.pci_bus_id, card.pci_device_id)
    start.cpu_nodes = numa.allowed_nodes()


def _versions() -> dict[str, str]:
    found = {"hotpath": __version__, "python": platform.python_version()}
    found["megatron-core"] = cores.imported().version
    for name, module in _LIBRARIES.items():
        if version := getattr(sys.modules.get(module), "__version__", None):
            found[name] = str(version)
    if torch.cuda.is_initialized() and dist.is_nccl_available():
        found["cuda"] = str(torch.version.cuda)
        found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def _settings(loop: Loop) -> dict[str, Setting]:
    configs = [config for section in _SECTIONS for config in loop.configs(section)]
    configs += [inner for config in configs if (inner := getattr(config, "transformer", None))]
    configs = list({id(config): config for config in configs}.values())
    found: dict[str, Setting] = {}
    for config in configs:
        megatrons = loop.megatrons_settings(config)
        for name, value in getattr(config, "__dict__", {}).items():
            wanted = not (_STATE.match(name) or _SECRET.search(name))
            wanted &= name in megatrons or type(value) in (bool, int, float)
            if wanted and (kept := _plain(name, value)) is not None:
                found.setdefault(name, kept)
    patches = {f"patch {each.patch.name}": str(each.state) for each in current.statuses()}
    return dict(sorted(found.items())) | patches


def _plain(name: str, value: Any) -> Setting:
    """Return a setting's value in the form to record, or None to leave it out."""
    if isinstance(value, enum.Enum):
        return value.name
    if type(value) in (bool, int, float):
        return value if abs(value) < 2**63 else str(value)  # JSON has no infinity
    if isinstance(value, list | tuple) and _CHOICE.search(name):
        return ",".join(str(_plain(name, item)) for item in value)
    if isinstance(value, torch.dtype) or (isinstance(value, str) and _CHOICE.search(name)):
        return _text(str(value)) if _WORD.fullmatch(str(value)) else None
    return None


def _text(value: str) -> str:
    return value[:200].encode(errors="replace").decode()
