"""Check the flags of a job with packed sequences, and describe a packed batch to the model."""

import importlib.util
from typing import Any

from megatron.core import utils
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.training import get_args, training
from megatron.training.datasets import sft_dataset

from megatron.hotpath.base import console, settings
from megatron.hotpath.base.errors import UsageError

# Core 0.18 cannot merge several packed samples into one microbatch.
MERGES_SAMPLES = hasattr(utils, "flatten_batch_for_packed_sequences")


def packing_flag(args: Any) -> str:
    """Return the flag that makes this job's sequences packed, or ""."""
    if getattr(args, "sft", False):
        return "--sft"
    masking = getattr(args, "dataloader_inter_document_masking", False)
    return "--dataloader-inter-document-masking" if masking else ""


def sample_length(args: Any) -> int:
    """Return the tokens in a sample. From Core 0.21, SFT can override --seq-length."""
    return int((args.sft and getattr(args, "max_seq_length_per_sample", None)) or args.seq_length)


def _sft_data_problem(args: Any) -> str:
    if not args.mock_data:
        if args.tokenizer_type != "SFTTokenizer":
            return "needs --tokenizer-type SFTTokenizer, which applies the chat template"
        if not importlib.util.find_spec("datasets"):
            return "reads its data with Hugging Face's datasets: pip install datasets"
    elif not hasattr(sft_dataset, "MockSFTDataset"):
        return "has no --mock-data before Core 0.20"
    elif args.tokenizer_type == "NullTokenizer":
        if getattr(args, "null_tokenizer_pad_id", 0) < 0:
            return "pads its mock samples, so it needs --null-tokenizer-pad-id 0"
        if args.vocab_size < sample_length(args):
            return "numbers its mock tokens by position, so --vocab-size must reach --seq-length"
    return ""


def _problem(args: Any) -> str:
    if settings.current.device == "cpu":
        return "needs Transformer Engine's attention on a GPU, so not --hotpath-device cpu"
    if args.transformer_impl == "local":  # also the default where it is not installed
        return "needs Transformer Engine, since Megatron's local layers take no packed sequences"
    if args.micro_batch_size > 1 and not MERGES_SAMPLES:
        return "needs --micro-batch-size 1 on this Core"
    if args.micro_batch_size > 1 and args.pipeline_model_parallel_size > 1:
        # A stage would receive the samples side by side, and not as one packed sequence.
        return "needs --micro-batch-size 1 with pipeline parallelism"
    if args.overlap_moe_expert_parallel_comm:
        return "is not implemented with --overlap-moe-expert-parallel-comm"
    if getattr(args, "log_packed_sequence_stats", False):
        return "is not implemented with --log-packed-sequence-stats"
    return _sft_data_problem(args) if args.sft else ""


def check_flags(args: Any) -> None:
    """Stop a job that asks for packed sequences where they cannot work."""
    if (flag := packing_flag(args)) and (problem := _problem(args)):
        console.stop(UsageError(f"{flag} {problem}"))


def packed_params(batch: dict[str, Any]) -> PackedSeqParams:
    """Return where a packed batch's sequences begin, and add them to the step's count of FLOPs."""
    ends, longest = batch["cu_seqlens"][0], batch["max_seqlen"].item()
    training.update_seqlen_stats_from_cu_seqlens(ends)
    params = PackedSeqParams("thd", ends, ends, max_seqlen_q=longest, max_seqlen_kv=longest)
    if MERGES_SAMPLES:  # the experts' loss for each sample splits them again
        params.tokens_per_sample = sample_length(get_args())
    return params
