"""Describes a job from Megatron's `args`: its model, its layout, and which stages are alike."""

from collections.abc import Hashable
from typing import Any

from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from megatron.training.arguments import core_transformer_config_from_args

from megatron.hotpath.planner.messages import Layout, Model, Shape
from megatron.hotpath.planner.rank import flags

# With one of these, layers may differ in ways that `_layer_kind` cannot see.
_UNEVEN = """
    spec hybrid_layer_pattern hybrid_override_pattern heterogeneous_layers_config_path
    heterogeneous_layers_config_encoded_json first_last_layers_bf16 te_precision_config_file
    num_microbatches_with_partial_activation_checkpoints fine_grained_activation_offloading
    moe_num_hash_layers
""".split()


def _layer_kind(args: Any, layer: int) -> Hashable:
    """Return the layer's value of each setting that is a list by layer or a frequency."""
    kind: list[Hashable] = []
    for name, value in vars(args).items():
        if isinstance(value, list) and len(value) >= args.num_layers:
            kind.append(repr(value[layer]))
        elif name.endswith("_freq") and type(value) is int and 1 < value <= args.num_layers:
            kind.append(layer % value)
    return tuple(kind)


def _stage_kind(args: Any, config: Any, stage: int) -> Hashable:
    is_an_end = stage in (0, args.pipeline_model_parallel_size - 1)
    if is_an_end or any(getattr(args, name, None) for name in _UNEVEN):
        return stage
    chunks = args.virtual_pipeline_model_parallel_size
    kind = []
    for chunk in range(chunks) if chunks else [None]:
        first = get_transformer_layer_offset(config, chunk, stage)
        layers = range(first, first + get_num_layers_to_build(config, chunk, stage))
        kind.append(tuple(_layer_kind(args, layer) for layer in layers))
    layout = config.pipeline_model_parallel_layout
    return tuple(kind), repr(layout.layout[stage]) if layout else None


def _in_flight(args: Any, stage: int, microbatches: int) -> int:
    after = args.pipeline_model_parallel_size - stage - 1
    if chunks := args.virtual_pipeline_model_parallel_size:
        return int(
            min(2 * after + (chunks - 1) * flags.group_size(args) + 1, microbatches * chunks)
        )
    return int(min(after + 1, microbatches))


def _attention(config: Any) -> tuple[int, int, int]:
    """Return the width of the queries, that of the keys and values, and the parameters."""
    hidden, heads = config.hidden_size, config.num_attention_heads
    if not config.multi_latent_attention:
        queries, keys = (config.kv_channels * n for n in (heads, config.num_query_groups))
        return queries, 2 * keys, 2 * hidden * (queries + keys)
    queries = heads * (config.qk_head_dim + config.qk_pos_emb_head_dim)
    values = heads * config.v_head_dim
    rank = config.q_lora_rank
    parameters = (hidden + queries) * rank if rank else hidden * queries
    parameters += config.kv_lora_rank * (hidden + queries + values) + values * hidden
    return queries, queries + values, parameters


def _expert_layers(config: Any) -> int:
    pattern = config.moe_layer_freq
    return sum(pattern) if isinstance(pattern, list) else len(range(0, config.num_layers, pattern))


def _model(args: Any, config: Any, vocabulary: int) -> Model:
    queries, keys_and_values, parameters = _attention(config)
    return Model(
        layers=config.num_layers,
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        query_groups=config.num_query_groups,
        query_width=queries,
        key_value_width=keys_and_values,
        attention_parameters=parameters,
        ffn=config.ffn_hidden_size,
        gated=config.gated_linear_unit,
        vocabulary=vocabulary,
        tied=not args.untie_embeddings_and_output_weights,
        sequence=args.seq_length,
        experts=config.num_moe_experts or 0,
        expert_layers=_expert_layers(config) if config.num_moe_experts else 0,
        experts_per_token=config.moe_router_topk,
        expert_ffn=config.moe_ffn_hidden_size or 0,
        shared_expert_ffn=config.moe_shared_expert_intermediate_size or 0,
        mtp_layers=config.mtp_num_layers or 0,
    )


def _layout(args: Any, config: Any) -> Layout:
    stages, chunks = args.pipeline_model_parallel_size, args.virtual_pipeline_model_parallel_size
    first, last = (
        sum(
            get_num_layers_to_build(config, c, stage) for c in (range(chunks) if chunks else [None])
        )
        for stage in (0, stages - 1)
    )
    return Layout(
        tensor=args.tensor_model_parallel_size,
        pipeline=stages,
        context=args.context_parallel_size,
        expert=args.expert_model_parallel_size,
        micro_batch=args.micro_batch_size,
        recompute=config.recompute_granularity or "none",
        chunks=chunks or 1,
        ends=None if first * stages == last * stages == config.num_layers else (first, last),
    )


def _recomputable(args: Any, config: Any) -> list[str]:
    modules = {
        # Fused attention keeps no scores.
        "core_attn": args.transformer_impl == "local" or args.attention_backend.name == "unfused",
        # With a bias, Core 0.21's backward pass through a recomputed MLP does not end.
        "mlp": not config.add_bias_linear,
        "moe_act": config.num_moe_experts and config.moe_grouped_gemm,
    }
    return [name for name, helps in modules.items() if helps]


def describe(args: Any, run: flags.Run, vocabulary: int) -> Shape:
    config = core_transformer_config_from_args(args)
    stages = range(args.pipeline_model_parallel_size)
    if len(stages) > 1 and (config.variable_seq_lengths or getattr(config, "mtp_standalone", 0)):
        raise flags.Refusal(
            "stages that send each other their tensors' shapes cannot be planned. That is so with "
            "variable lengths, and with multi-token prediction outside the last stage"
        )
    stride = args.world_size // len(stages)
    if args.use_tp_pp_dp_mapping:
        stride = args.tensor_model_parallel_size * args.context_parallel_size
    kinds = [_stage_kind(args, config, stage) for stage in stages]
    return Shape(
        model=_model(args, config, vocabulary),
        layout=_layout(args, config),
        global_batch=run.global_batch,
        microbatches=run.microbatches,
        ranks=[stage * stride for stage in stages],
        alike=[kinds.index(kind) for kind in kinds],
        in_flight=[_in_flight(args, stage, run.microbatches) for stage in stages],
        has_engine=args.transformer_impl == "transformer_engine",
        shards_optimizer=args.use_distributed_optimizer or args.optimizer == "adam",
        fsdp=flags.uses_fsdp(args),
        packed=run.packed,
        resumes=run.loads_optimizer,
        recomputable=_recomputable(args, config),
    )
