"""Build the GPT model on Core 0.18. Later Cores build it themselves."""

import inspect
from collections.abc import Callable
from typing import Any

from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer.spec_utils import import_module
from megatron.training import arguments, get_args


def _options(function: Callable[..., Any], source: Any) -> dict[str, Any]:
    """Return the attributes of `source` that `function` has parameters for.

    Megatron gives a setting the same name in its args, its configs and its functions.
    """
    names = inspect.signature(function).parameters
    return {name: getattr(source, name) for name in names if hasattr(source, name)}


def _one_layer_spec(config: Any) -> Any:
    build = {
        "transformer_engine": gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec,
        "inference_optimized": gpt_layer_specs.get_gpt_layer_with_inference_spec,
        "local": gpt_layer_specs.get_gpt_layer_local_spec,
    }[config.transformer_impl]
    options = _options(build, config)
    options.pop("fp8", None)  # the parameter is deprecated; the layers read it from the config
    if config.num_moe_experts:
        options["num_experts"] = config.num_moe_experts
    return build(**options)


def _decoder_spec(args: Any, config: Any, vp_stage: int | None) -> Any:
    if args.spec is not None:
        return import_module(args.spec)
    use_te = config.transformer_impl == "transformer_engine"
    if config.num_moe_experts:
        block = gpt_layer_specs.get_gpt_decoder_block_spec
        return block(config, use_te, config.normalization, config.qk_l2_norm, vp_stage=vp_stage)
    return _one_layer_spec(config)


def _mtp_spec(config: Any, decoder: Any, vp_stage: int | None) -> Any:
    """Return the spec of this stage's multi-token prediction block, or None if it has none."""
    if not config.mtp_num_layers:
        return None
    use_te = config.transformer_impl == "transformer_engine"
    if getattr(decoder, "layer_specs", None) == []:  # the layout gives this stage no other layer
        layer = _one_layer_spec(config)
    else:
        every_layer = gpt_layer_specs.get_gpt_decoder_layer_specs
        layer = every_layer(config, use_te, config.normalization, config.qk_l2_norm)[-1]
    return gpt_layer_specs.get_gpt_mtp_block_spec(config, layer, use_te, vp_stage=vp_stage)


def build_model(config: Any = None, vp_stage: int | None = None, **placement: Any) -> GPTModel:
    args = get_args()
    config = config or arguments.core_transformer_config_from_args(args)
    same_name = (
        "fp16_lm_cross_entropy",
        "position_embedding_type",
        "rotary_percent",
        "rotary_base",
    )
    decoder = _decoder_spec(args, config, vp_stage)
    return GPTModel(
        config,
        decoder,
        args.padded_vocab_size,
        args.max_position_embeddings,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        rope_scaling=args.use_rope_scaling,
        mtp_block_spec=_mtp_spec(config, decoder, vp_stage),
        vp_stage=vp_stage,
        **{name: getattr(args, name) for name in same_name},
        **placement,
    )
