"""The options that advice may name in a loop that is neither Megatron-LM's nor Bridge's.

The names are those of ms-swift 4.6.0 and verl 0.9.1. Any other loop gets the fields of Core's
configs. A setting is left out where the loop lacks it, or takes it and does not do its part. So no
loop here has CUDA graphs, which need the loop to capture them.
"""

from megatron.hotpath.formats.record import Setting

# These patches change Megatron-LM's or Bridge's own loop, or need the gate before its update.
IDLE_PATCHES = frozenset(
    """
    deferred-checks graph-checks grad-norm logged-norms step-tail late-logging time-limit
    exit-signal steady-gc
    """.split()
)

_MODEL = """
    recompute_granularity recompute_method recompute_num_layers pipeline_model_parallel_layout
    account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split
    moe_router_load_balancing_type moe_aux_loss_coeff moe_expert_capacity_factor
    moe_pad_expert_input_to_capacity moe_token_dispatcher_type
"""
_ENDS = "num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage"
_STAGES = "virtual_pipeline_model_parallel_size overlap_p2p_comm batch_p2p_comm"
_DDP = "overlap_grad_reduce overlap_param_gather use_distributed_optimizer"


def _after(prefix: str, *settings: str) -> dict[str, str]:
    return {setting: prefix + setting for setting in " ".join(settings).split()}


CORE = {
    **_after("TransformerConfig.", _MODEL, _ENDS, _STAGES, "bf16 fp16 use_cpu_initialization"),
    **_after(
        "TransformerConfig.",
        "moe_router_enable_expert_bias moe_router_score_function moe_router_bias_update_rate",
    ),
    **_after("DistributedDataParallelConfig.", "overlap_grad_reduce use_distributed_optimizer"),
    **_after("OptimizerConfig.", "initial_loss_scale loss_scale_window"),
    **_after("BlendedMegatronDatasetConfig.", "path_to_cache"),
}

# ms-swift's `--loss_scale` weighs the tokens' losses. It has no option for fp16's loss scale.
SWIFT = {
    **_after("--", _MODEL, _STAGES, _DDP, "bf16 fp16 use_cpu_initialization"),
    **_after("--", "micro_batch_size global_batch_size manual_gc async_save"),
    "num_layers_in_first_pipeline_stage": "--decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "--decoder_last_pipeline_num_layers",
    "moe_router_bias_update_rate": "moe_router_bias_update_rate in --megatron_extra_kwargs",
    "manual_gc_interval": "--manual_gc_steps",
    "num_workers": "--dataloader_num_workers",
    "save_interval": "--save_steps",
    "log_interval": "--logging_steps",
}

# Hydra's `++` sets a key whether or not the config has it. verl takes `async_save`, but never
# finishes such a save.
VERL = {
    **_after("++engine.override_transformer_config.", _MODEL, _ENDS, "moe_router_bias_update_rate"),
    **_after("++engine.override_ddp_config.", "overlap_grad_reduce"),
    **_after("engine.", "virtual_pipeline_model_parallel_size use_distributed_optimizer dtype"),
    "global_batch_size": (
        "data.train_batch_size (in RL, actor_rollout_ref.actor.ppo_mini_batch_size or "
        "critic.ppo_mini_batch_size)"
    ),
    "micro_batch_size": (
        "data.micro_batch_size_per_gpu (data.max_token_len_per_gpu with data.use_dynamic_bsz; in "
        "RL, the actor's or critic's ppo_micro_batch_size_per_gpu or ppo_max_token_len_per_gpu)"
    ),
    "num_workers": "data.num_workers (in RL, data.dataloader_num_workers)",
    "save_interval": "trainer.save_freq",
}
ENGINE_IN_RL = " (in RL, write actor_rollout_ref.actor.megatron or critic.megatron for engine)"

NAMES = {"swift": SWIFT, "verl": VERL, "core": CORE}


def with_value(name: str, value: Setting, loop: str) -> str:
    """Return one of the loop's options with a value, as its user writes it."""
    if loop == "swift":
        return f"{name} {str(value).lower() if isinstance(value, bool) else value}"
    return f"{name}={value}" if loop == "verl" else f"{name}={value!r}"
