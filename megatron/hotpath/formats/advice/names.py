"""The name that each training loop has for a setting that advice names.

A setting is known by Megatron Core's name for it. A name in capitals is an environment variable,
and `patch NAME` is one of our patches. This file has Megatron-LM's and Bridge's names, and
`other_loops` has the rest.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from megatron.hotpath.formats.advice import other_loops
from megatron.hotpath.formats.record import Setting

type LoopName = Literal["megatron_lm", "bridge", "swift", "verl", "core"]
type Changes = Mapping[str, Setting]  # None takes a setting or a variable away

PATCH = "patch "  # as in the record's settings


class Names(NamedTuple):
    """A setting's name in each loop. It is empty where we know of none."""

    megatron_lm: str  # a flag
    bridge: str  # a field of the `ConfigContainer`


def _in(section: str, settings: str, **flags: str) -> dict[str, Names]:
    """Name the settings of one section of Bridge's config. `flags` has the irregular flags."""
    flags |= {setting: f"--{setting.replace('_', '-')}" for setting in settings.split()}
    return {setting: Names(flag, f"{section}.{setting}") for setting, flag in flags.items()}


NAMES: dict[str, Names] = {
    **_in(
        "model",
        """
        cuda_graph_impl cuda_graph_modules cuda_graph_scope
        recompute_granularity recompute_method recompute_num_layers pipeline_model_parallel_layout
        account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split
        moe_router_load_balancing_type moe_aux_loss_coeff moe_router_enable_expert_bias
        moe_router_score_function moe_expert_capacity_factor moe_pad_expert_input_to_capacity
        moe_token_dispatcher_type moe_flex_dispatcher_backend moe_grouped_gemm
        moe_expert_rank_capacity_factor use_transformer_engine_op_fuser
        moe_router_bias_update_rate use_cpu_initialization
        """,
        virtual_pipeline_model_parallel_size="--num-virtual-stages-per-pipeline-rank",
        num_layers_in_first_pipeline_stage="--decoder-first-pipeline-num-layers",
        num_layers_in_last_pipeline_stage="--decoder-last-pipeline-num-layers",
        use_te_rng_tracker="",
        overlap_p2p_comm="",
        batch_p2p_comm="",
    ),
    **_in(
        "train",
        "micro_batch_size global_batch_size manual_gc manual_gc_interval empty_unused_memory_level",
    ),
    **_in("optimizer", "use_distributed_optimizer optimizer_cuda_graph"),
    **_in("ddp", "overlap_grad_reduce overlap_param_gather"),
    **_in(
        "dataset",
        "num_workers num_dataset_builder_threads",
        path_to_cache="--data-cache-path",
    ),
    **_in("checkpoint", "save save_interval async_save async_strategy use_persistent_ckpt_worker"),
    **_in("logger", "log_interval tensorboard_log_interval"),
    **_in("mixed_precision", "bf16 fp16 initial_loss_scale loss_scale loss_scale_window"),
    "mixed_precision": Names("", "mixed_precision"),
    "num_layers_per_virtual_pipeline_stage": Names("--num-layers-per-virtual-pipeline-stage", ""),
}


def in_args(setting: str) -> str:
    """Return a setting's name in Megatron-LM's `args`, under which older Cores record it."""
    flag = NAMES[setting].megatron_lm if setting in NAMES else ""
    return flag.removeprefix("--").replace("-", "_")


def name(setting: str, loop: LoopName) -> str:
    """Return what a user of `loop` calls a setting, a variable or a patch, or else ""."""
    if loop in other_loops.NAMES:
        return _in_another_loop(setting, loop)
    if setting.startswith(PATCH):
        return f"--hotpath-enable {setting.removeprefix(PATCH)}"
    return setting if setting.isupper() else str(getattr(NAMES[setting], loop))


def _in_another_loop(setting: str, loop: LoopName) -> str:
    if setting.startswith(PATCH):  # only a variable reaches the workers that Ray starts
        patch = setting.removeprefix(PATCH)
        return "" if patch in other_loops.IDLE_PATCHES else f"HOTPATH_ENABLE={patch}"
    return setting if setting.isupper() else other_loops.NAMES[loop].get(setting, "")


def spell(setting: str, value: Setting, loop: LoopName) -> str:
    """Return a setting with its value, as a user of `loop` writes it."""
    called = name(setting, loop)
    if setting.startswith(PATCH):
        return called
    if setting.isupper():
        return f"{called}={value}"
    if loop in other_loops.NAMES:
        return other_loops.with_value(called, value, loop)
    if loop == "bridge":
        return f"{called}={value!r}"
    return called if value is True else f"{called} {value}"
