"""Take one microbatch from the data loader, and put this rank's share of it on the device."""

import collections
import inspect
from collections.abc import Iterator
from typing import Any

from megatron.core import parallel_state as state
from megatron.core import utils
from megatron.training import get_args

from megatron.hotpath.gpt import packing, stages

# A blended dataset also gives `dataset_id`. It is left out: it has no sequence dimension to split.
_PER_TOKEN = ("tokens", "position_ids", "attention_mask", "labels", "loss_mask")
_LENGTHS = ("cu_seqlens", "max_seqlen")  # of packed sequences

_TENSOR_PARAMETERS = set(inspect.signature(utils.get_batch_on_this_tp_rank).parameters)
_CONTEXT_PARAMETERS = set(inspect.signature(utils.get_batch_on_this_cp_rank).parameters)


def _modes(parameters: set[str], args: Any) -> dict[str, bool]:
    """Return the switches that are among a function's `parameters`. Their names vary by Core."""
    packed = bool(packing.packing_flag(args))
    modes = {"is_sft": packed, "has_cu_seqlens": packed, "is_hybrid_cp": False, "dynamic_cp": False}
    # Only SFT pads each document so that it divides among the context-parallel ranks.
    modes["use_per_sequence_balancing"] = packed and not args.sft
    return {name: on for name, on in modes.items() if name in parameters}


def get_batch(loader: Iterator[dict[str, Any]], vp_stage: int | None) -> dict[str, Any]:
    """Return the next microbatch. A tensor that this rank does not need is None."""
    batch: dict[str, Any] = collections.defaultdict(lambda: None)
    if not stages.reads_data(vp_stage):
        return batch
    args = get_args()
    tp_rank = state.get_tensor_model_parallel_rank()
    if tp_rank == 0:
        # Leave the loader's dict unchanged: the rerun state machine keeps it to replay the step.
        loaded = next(loader)
        keys = [key for key in (*_PER_TOKEN, *_LENGTHS) if key in loaded]
        batch |= {key: loaded[key].cuda(non_blocking=True) for key in keys}
    if args.tensor_model_parallel_size > 1:
        batch |= utils.get_batch_on_this_tp_rank(
            batch,
            tp_rank=tp_rank,
            broadcast_group=state.get_tensor_model_parallel_group(),
            broadcast_src_rank=state.get_tensor_model_parallel_src_rank(),
            is_pipeline_first_stage=state.is_pipeline_first_stage(),
            is_pipeline_last_stage=state.is_pipeline_last_stage(),
            pipeline_model_parallel_size=args.pipeline_model_parallel_size,
            seq_length=packing.sample_length(args),
            micro_batch_size=args.micro_batch_size,
            create_attention_mask_in_dataloader=args.create_attention_mask_in_dataloader,
            cp_size=args.context_parallel_size,
            mtp_on_this_rank=stages.holds_mtp(vp_stage),
            **_modes(_TENSOR_PARAMETERS, args),
        )
    if packing.packing_flag(args) and packing.MERGES_SAMPLES:
        batch |= utils.flatten_batch_for_packed_sequences(batch)
    if not stages.needs_tokens(vp_stage):  # its attention needs only the lengths
        batch |= dict.fromkeys(_PER_TOKEN)
    elif args.context_parallel_size > 1:
        modes, group = _modes(_CONTEXT_PARAMETERS, args), state.get_context_parallel_group()
        batch |= utils.get_batch_on_this_cp_rank(batch, cp_group=group, **modes)
    return batch
