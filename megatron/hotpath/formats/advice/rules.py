"""The conditions that the table uses, and the changes that depend on the job.

They follow the checks of Core 0.16 to 0.21 and of Bridge, and what crashes after passing those.
"""

import re

from megatron.hotpath.base import cores
from megatron.hotpath.formats.advice.names import Changes
from megatron.hotpath.formats.advice.remedy import Condition
from megatron.hotpath.formats.advice.setup import Setup
from megatron.hotpath.formats.record import Setting

_BLACKWELL = re.compile(r"\bG?B\d{2,3}\b|Blackwell|RTX 50\d0")
_BEFORE_AMPERE = re.compile(r"\b(V100S?|P100|P40|T4)\b")
_ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_BALANCING = "moe_router_load_balancing_type"


def has(*settings: str) -> Condition:
    return lambda setup: setup.has(*settings)


def equals(setting: str, *values: Setting) -> Condition:
    return lambda setup: setup.get(setting) in values


def over(setting: str, number: float) -> Condition:
    return lambda setup: setup.number(setting) > number


def on_gpu(setup: Setup) -> bool:
    return setup.on_gpu


def batch_varies(setup: Setup) -> bool:
    return setup.batch_varies


def before_ampere(setup: Setup) -> bool:
    return bool(_BEFORE_AMPERE.search(setup.gpu))


def local_layers(setup: Setup) -> bool:
    return not setup.on_gpu or setup.get("transformer_impl") == "local"


experts = has("num_moe_experts", "num_experts")
fsdp = has("use_megatron_fsdp", "use_custom_fsdp", "use_torch_fsdp2")
offloads = has("cpu_offloading", "fine_grained_activation_offloading")
packed = has(
    *("sft", "dataloader_inter_document_masking", "inter_document_masking", "use_varlen_dataset"),
    *("variable_seq_lengths", "hybrid_context_parallel", "dynamic_context_parallel"),
    *("enable_offline_packing", "enable_in_batch_packing", "enable_global_batch_packing"),
)


def other_optimizer(setup: Setup) -> bool:
    return setup.get("optimizer") not in (None, "adam", "sgd")


# Communication.


def shares_gradients(setup: Setup) -> bool:
    return setup.replicas * setup.size("context_parallel_size") > 1


def refuses_overlap(setup: Setup) -> bool:
    return setup.get("optimizer") == "muon" and setup.core < (0, 18)


def overlaps(setup: Setup) -> Changes:
    """Overlap the reduction of gradients, and the gather of parameters where there is one."""
    gathers = setup.has("use_distributed_optimizer") and not setup.has("save_params_interval")
    # The gather is safe only in a loop that waits for it before it saves or exports the weights.
    if (gathers or not setup.known) and setup.name("overlap_param_gather"):
        return {"overlap_grad_reduce": True, "overlap_param_gather": True}
    return {"overlap_grad_reduce": True}


def lacks_cores_ddp(setup: Setup) -> bool:
    return bool(setup.other_loop) and "overlap_grad_reduce" not in setup.settings


def what_overlap_needs(setup: Setup) -> str:
    if setup.loop == "core":
        return ", if the loop runs all microbatches but the last under the model's `no_sync`"
    # Muon may refuse the overlap. A job with the distributed optimizer does not use Muon.
    return "" if setup.has("use_distributed_optimizer") else ", unless the optimizer is Muon"


def needs_one_connection(setup: Setup) -> bool:
    """Return whether Megatron insists on one queue. An unknown GPU counts as an older one."""
    split = setup.size("tensor_model_parallel_size") * setup.size("context_parallel_size") > 1
    return split and not _BLACKWELL.search(setup.gpu) and not fsdp(setup)


# CUDA graphs.


def whole_graph(setup: Setup) -> bool:
    chosen = ("cuda_graph_impl", "cuda_graph_scope")
    return any("full_iteration" in str(setup.get(setting)) for setting in chosen)


def layer_graphs(setup: Setup) -> bool:
    return setup.has("cuda_graph_impl") and not whole_graph(setup)


def shapes_vary(setup: Setup) -> bool:
    # Of Bridge's datasets, only the one for pretraining has this setting, and one length.
    fine_tunes = setup.loop == "bridge" and "reset_position_ids" not in setup.settings
    return bool(packed(setup) or fine_tunes or setup.batch_varies or setup.has("perform_rl_step"))


def checks_refuse_a_graph(setup: Setup) -> bool:
    """Return whether the NaN checks are on, where only our patch lets a graph have them."""
    checks = setup.has("check_for_nan_in_loss_and_grad", "check_for_nan_in_loss")
    allowed = setup.core >= (0, 21) and setup.loop == "megatron_lm"
    return checks and not allowed and setup.get("patch graph-checks") != "applied"


def stages_wait_in_a_graph(setup: Setup) -> bool:
    return setup.stages > 1 and setup.core < (0, 21)


def old_engine(setup: Setup) -> bool:
    return () < cores.release(setup.versions.get("transformer-engine", "")) < (2, 6)


def recomputes_dropout(setup: Setup) -> bool:
    return setup.has("recompute_granularity") and setup.has("attention_dropout", "hidden_dropout")


def _graph_safe_random_numbers(setup: Setup) -> Changes:
    return {"use_te_rng_tracker": True} if setup.loop == "bridge" else {}  # Megatron-LM sets it


def _update_can_be_captured(setup: Setup) -> bool:
    # With the update in a graph, saving the optimizer fails an assertion.
    refused = setup.has("save_interval", "fp16", "optimizer_cpu_offload", "embedding_min_norm")
    skips = setup.number("grad_norm_skip_threshold")  # infinity is recorded as text
    fused_adam = setup.get("optimizer") == "adam" and not local_layers(setup)
    return setup.core >= (0, 19) and fused_adam and not (refused or skips)


def graph_of_the_iteration(setup: Setup) -> Changes:
    changes: dict[str, Setting] = {"cuda_graph_impl": "full_iteration"}
    if setup.core < (0, 18):
        changes = {"cuda_graph_impl": "local", "cuda_graph_scope": "full_iteration"}
    if _update_can_be_captured(setup):
        changes["optimizer_cuda_graph"] = True
    return {**changes, **_graph_safe_random_numbers(setup)}


def graphs_of_layers(setup: Setup) -> Changes:
    """Graph each layer, or only its attention if the rest has experts, whose shapes vary."""
    changes: dict[str, Setting] = {"cuda_graph_impl": "transformer_engine"}
    if experts(setup) or not setup.known:
        changes["cuda_graph_modules" if setup.core >= (0, 18) else "cuda_graph_scope"] = "attn"
    if expandable(setup):
        changes["NCCL_GRAPH_REGISTER"] = "0"
    return {**changes, **_graph_safe_random_numbers(setup)}


# Memory.


def _allocator_options(setup: Setup) -> str:
    return ",".join(setup.environment.get(name, "") for name in _ALLOCATOR).replace(" ", "")


def expandable(setup: Setup) -> bool:
    return "expandable_segments:True" in _allocator_options(setup)


def cudas_allocator(setup: Setup) -> bool:
    return "cudaMallocAsync" in _allocator_options(setup)


def expandable_segments(setup: Setup) -> Changes:
    variable = next(filter(setup.has, _ALLOCATOR), _ALLOCATOR[0])
    changes: dict[str, Setting] = {variable: "expandable_segments:True"}
    if setup.get("cuda_graph_impl") == "transformer_engine":
        changes["NCCL_GRAPH_REGISTER"] = "0"
    return changes


def what_distributing_needs(setup: Setup) -> str:
    if setup.loop == "core":
        return " and the same in the `OptimizerConfig`, if the optimizer is Core's Adam"
    return ", if the optimizer is Adam"


def overrides_recomputation(setup: Setup) -> list[str]:
    """Return the flag that would make the recomputation selective again, if the job may have it."""
    may = setup.get("recompute_granularity") == "selective" or setup.has("recompute_activations")
    return ["--recompute-activations"] if may and setup.loop == "megatron_lm" else []


def batches_halve(setup: Setup) -> bool:
    """Return whether training and evaluation can be cut into half as many microbatches."""
    in_twos = 2 * (setup.stages if setup.chunks > 1 else 1)
    samples = 2 * setup.size("micro_batch_size") * setup.replicas
    return (
        setup.microbatches % in_twos == 0 and not setup.number("eval_global_batch_size") % samples
    )


def one_packed_sample_only(setup: Setup) -> bool:
    return bool(packed(setup)) and (
        setup.stages > 1 or setup.core < (0, 19) or setup.loop == "bridge"
    )


# Experts.


def routes_by_another_rule(setup: Setup) -> bool:
    """Return whether the router balances by a rule that takes no loss and no capacity."""
    return bool(re.search("sinkhorn|quantile", str(setup.get(_BALANCING))))


def has_balancing_loss(setup: Setup) -> bool:
    kinds = str(
        setup.get(_BALANCING)
    )  # several kinds have a list of weights, which is not recorded
    return "aux_loss" in kinds and ("," in kinds or setup.has("moe_aux_loss_coeff"))


def balancing_loss(setup: Setup) -> Changes:
    kind = setup.get(_BALANCING)
    return {_BALANCING: kind if "aux_loss" in str(kind) else "aux_loss", "moe_aux_loss_coeff": 0.01}


# Saves and precision.


def background_saves(setup: Setup) -> Changes:
    if setup.loop == "swift":  # it chooses the strategy itself
        return {"async_save": True}
    changes: dict[str, Setting] = {"async_save": True, "use_persistent_ckpt_worker": True}
    if (0, 17) <= setup.core <= (0, 19):  # the other strategy needs a package
        changes["async_strategy"] = "mcore"
    return changes


def what_bf16_needs(setup: Setup) -> str:
    if setup.loop == "core":
        return ". The parameters' dtype and the `OptimizerConfig` must match"
    return ""


def bf16(setup: Setup) -> Changes:
    if setup.loop == "bridge":
        return {"mixed_precision": "bf16_mixed"}
    if setup.loop == "verl":
        return {"dtype": "bfloat16"}
    if setup.other_loop:
        return {"bf16": True, "fp16": False}
    return {"bf16": True, "fp16": None, "loss_scale": None}
