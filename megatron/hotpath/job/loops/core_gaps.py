"""Marks the saves and the offloading between two updates of a loop that we do not know.

The time between updates that no function here claims, and that is no forward-only pass, is
`outside`. A function that this job never imports costs nothing.
"""

import io
from contextlib import AbstractContextManager
from functools import partial

from megatron.hotpath.engine import Call
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.loops.core_steps import MODELS, is_on_this_thread, late
from megatron.hotpath.job.step import phases

_DDP = "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel"
_OPTIMIZER = "megatron.core.optimizer.optimizer"
_MOVES = (
    "offload_megatron_model_to_cpu",
    "offload_megatron_optimizer",
    "load_megatron_model_to_gpu",
    "load_megatron_optimizer",
)

_SAVES = (
    "megatron.core.dist_checkpointing.serialization:save",
    "torch.distributed.checkpoint.state_dict_saver:save",
    "safetensors.torch:save_file",
    "swift.megatron.trainers.base:BaseMegatronTrainer.save_checkpoint",
    "verl.utils.checkpoint.checkpoint_handler:CheckpointHandler.save_checkpoint",
    "verl.workers.engine.megatron.transformer_impl:MegatronEngine.save_checkpoint",
)
_OFFLOADS = (
    *(f"{model}._apply" for model in MODELS),  # which `to`, `cpu` and `cuda` call
    f"{_DDP}.offload_grad_buffers",
    f"{_DDP}.restore_grad_buffers",
    f"{_OPTIMIZER}:MegatronOptimizer.offload_to_cpu",
    f"{_OPTIMIZER}:MegatronOptimizer.restore_from_cpu",
    *(f"swift.megatron.trainers.utils:{name}" for name in _MOVES),
    *(f"verl.utils.megatron_utils:{name}" for name in _MOVES),
    "torch_memory_saver.entrypoint:TorchMemorySaver.pause",  # which slime calls
    "torch_memory_saver.entrypoint:TorchMemorySaver.resume",
)


def _between_steps(phase: Phase, call: Call) -> AbstractContextManager[None] | None:
    return phases.during(phase) if not phases.stack and is_on_this_thread() else None


def _torch_save(call: Call) -> AbstractContextManager[None] | None:
    # Pickling a tensor, as Ray does with every result, saves it to memory.
    in_memory = isinstance(call.arguments.get("f"), io.BytesIO)
    return None if in_memory else _between_steps(Phase.CHECKPOINT, call)


SWAPS = (
    late("torch.serialization:save", hook=_torch_save),
    *(late(target, hook=partial(_between_steps, Phase.CHECKPOINT)) for target in _SAVES),
    *(late(target, hook=partial(_between_steps, Phase.OFFLOAD)) for target in _OFFLOADS),
)
