"""Sets the Megatron flags that a CPU run needs, and refuses those that need a GPU."""

from typing import Any

from megatron.hotpath.base import console
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.engine import Call
from megatron.hotpath.job.loops.megatron_lm import MEGATRON_LM, flags_in_use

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


def _before_validation(args: Any, call: Call) -> None:
    for flag in flags_in_use(args, _NEED_A_GPU):
        console.stop(UsageError(f"{flag} needs a GPU, so not --hotpath-device cpu"))
    vars(args).update(_SET)


SWAP = MEGATRON_LM.around_validation(_before_validation)
