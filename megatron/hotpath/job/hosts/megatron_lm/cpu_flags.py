"""The Megatron flags that a CPU run needs, and those it must refuse."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from megatron.hotpath.base import console
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.hosts.megatron_lm.local_layers import flags_in_use

# Whatever needs Transformer Engine is refused by the local-layers patch.
_NEED_A_GPU = {
    "--cuda-graph-impl": ("cuda_graph_impl", "none"),
    "--enable-cuda-graph": ("enable_cuda_graph", False),
    "--external-cuda-graph": ("external_cuda_graph", False),
    "--optimizer-cuda-graph": ("optimizer_cuda_graph", False),
    "--optimizer-cpu-offload": ("optimizer_cpu_offload", False),
    "--cpu-offloading-num-layers": ("cpu_offloading_num_layers", 0),
    "--fine-grained-activation-offloading": ("fine_grained_activation_offloading", False),
    "--use-megatron-fsdp": ("use_megatron_fsdp", False),
    "--use-torch-fsdp2": ("use_torch_fsdp2", False),
    "--use-nccl-ub": ("nccl_ub", False),
    "--use-sharp": ("use_sharp", False),
    "--moe-permute-fusion": ("moe_permute_fusion", False),
    "--moe-router-fusion": ("moe_router_fusion", False),
    "--record-memory-history": ("record_memory_history", False),
    "--log-energy": ("log_energy", False),
    "--log-straggler": ("log_straggler", False),
    "--gpu-sniff-test-interval": ("gpu_sniff_test_interval", None),
    "--use-persistent-ckpt-worker": ("use_persistent_ckpt_worker", False),
    "--inprocess-restart": ("inprocess_restart", False),
}

_SET = {
    "distributed_backend": "gloo",
    "bias_gelu_fusion": False,
    "bias_swiglu_fusion": False,
    "bias_dropout_fusion": False,
}


def _before_validation(original: Callable[..., Any], module: ModuleType) -> Callable[..., Any]:
    @functools.wraps(original)
    def validate_args(args: Any, *rest: Any, **kwargs: Any) -> Any:
        for flag in flags_in_use(args, _NEED_A_GPU):
            console.stop(UsageError(f"{flag} needs a GPU, so not --hotpath-device cpu"))
        vars(args).update(_SET)
        return original(args, *rest, **kwargs)

    return validate_args


SWAPS = (Swap("megatron.training.arguments:validate_args", _before_validation),)
