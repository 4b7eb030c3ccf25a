"""Take one microbatch from the data loader, and put this rank's share of it on the device."""

import collections
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from megatron.core import parallel_state as state
from megatron.core import utils
from megatron.training import get_args

from megatron.hotpath.gpt import stages

# A blended dataset also gives `dataset_id`. It is left out: it has no sequence dimension to split.
_KEYS = ("tokens", "position_ids", "attention_mask", "labels", "loss_mask")


def _unused_modes(function: Callable[..., Any]) -> dict[str, bool]:
    """Return the arguments that turn off packed sequences and dynamic context parallelism.

    Their names differ between Cores, so they are looked up in the signature of `function`.
    """
    names = {"is_sft", "has_cu_seqlens", "is_hybrid_cp", "dynamic_cp"}
    return dict.fromkeys(names.intersection(inspect.signature(function).parameters), False)


_TENSOR_MODES = _unused_modes(utils.get_batch_on_this_tp_rank)
_CONTEXT_MODES = _unused_modes(utils.get_batch_on_this_cp_rank)


def get_batch(loader: Iterator[dict[str, Any]], vp_stage: int | None) -> dict[str, Any]:
    """Return the next microbatch. A tensor that this rank does not need is None."""
    batch: dict[str, Any] = collections.defaultdict(lambda: None)
    if not stages.needs_tokens(vp_stage):
        return batch
    args = get_args()
    tp_rank = state.get_tensor_model_parallel_rank()
    if tp_rank == 0:
        # Leave the loader's dict unchanged: the rerun state machine keeps it to replay the step.
        loaded = next(loader)
        batch |= {key: loaded[key].cuda(non_blocking=True) for key in _KEYS if key in loaded}
    if args.tensor_model_parallel_size > 1:
        batch |= utils.get_batch_on_this_tp_rank(
            batch,
            tp_rank=tp_rank,
            broadcast_group=state.get_tensor_model_parallel_group(),
            broadcast_src_rank=state.get_tensor_model_parallel_src_rank(),
            is_pipeline_first_stage=state.is_pipeline_first_stage(),
            is_pipeline_last_stage=state.is_pipeline_last_stage(),
            pipeline_model_parallel_size=args.pipeline_model_parallel_size,
            seq_length=args.seq_length,
            micro_batch_size=args.micro_batch_size,
            create_attention_mask_in_dataloader=args.create_attention_mask_in_dataloader,
            cp_size=args.context_parallel_size,
            mtp_on_this_rank=stages.holds_mtp(vp_stage),
            **_TENSOR_MODES,
        )
    if args.context_parallel_size > 1:
        group = state.get_context_parallel_group()
        batch |= utils.get_batch_on_this_cp_rank(batch, cp_group=group, **_CONTEXT_MODES)
    return batch
