"""Say which pipeline stages read the data and hold the word embeddings."""

import functools
from typing import Any

from megatron.core.transformer import multi_token_prediction as mtp
from megatron.training import arguments, get_args
from megatron.training.utils import is_first_or_last_pipeline_stage

from megatron.hotpath.gpt.packing import packing_flag


@functools.cache
def _config() -> Any:
    """Return a transformer config, which has the pipeline's layout in parsed form."""
    return arguments.core_transformer_config_from_args(get_args())


def holds_mtp(vp_stage: int | None) -> bool:
    """Return whether this stage has the multi-token prediction (MTP) layers."""
    if not get_args().mtp_num_layers:
        return False
    layout, layers = _config().pipeline_model_parallel_layout, _config().mtp_num_layers
    return bool(mtp.mtp_on_this_rank(layout, layers, ignore_virtual=False, vp_stage=vp_stage))


def needs_tokens(vp_stage: int | None) -> bool:
    """Return whether this stage embeds tokens or computes a loss."""
    return bool(is_first_or_last_pipeline_stage(vp_stage)) or holds_mtp(vp_stage)


def reads_data(vp_stage: int | None) -> bool:
    """Return whether this stage reads the data. Every stage needs packed sequences' lengths."""
    return needs_tokens(vp_stage) or bool(packing_flag(get_args()))


def embedding_ranks(pipeline: list[int]) -> list[int]:
    """Return the ranks of `pipeline` that hold a copy of the word embeddings."""
    args, ranks = get_args(), {pipeline[0]}
    if not args.untie_embeddings_and_output_weights:
        ranks.add(pipeline[-1])
    if args.mtp_num_layers:  # MTP embeds the shifted tokens itself
        ranks.update(mtp.get_mtp_ranks(pipeline, _config()))
    return sorted(ranks)
