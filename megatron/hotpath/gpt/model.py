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


def _layer_spec(args: Any, config: Any, vp_stage: int | None) -> Any:
    if args.spec is not None:
        return import_module(args.spec)
    use_te = config.transformer_impl == "transformer_engine"
    if config.num_moe_experts:
        block = gpt_layer_specs.get_gpt_decoder_block_spec
        return block(config, use_te, config.normalization, config.qk_l2_norm, vp_stage=vp_stage)
    build = {
        "transformer_engine": gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec,
        "inference_optimized": gpt_layer_specs.get_gpt_layer_with_inference_spec,
        "local": gpt_layer_specs.get_gpt_layer_local_spec,
    }[config.transformer_impl]
    options = _options(build, config)
    options.pop("fp8", None)  # the parameter is deprecated; the layers read it from the config
    return build(**options)


def build_model(config: Any = None, vp_stage: int | None = None, **placement: Any) -> GPTModel:
    args = get_args()
    config = config or arguments.core_transformer_config_from_args(args)
    same_name = (
        "fp16_lm_cross_entropy",
        "position_embedding_type",
        "rotary_percent",
        "rotary_base",
    )
    return GPTModel(
        config,
        _layer_spec(args, config, vp_stage),
        args.padded_vocab_size,
        args.max_position_embeddings,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        rope_scaling=args.use_rope_scaling,
        vp_stage=vp_stage,
        **{name: getattr(args, name) for name in same_name},
        **placement,
    )
