"""Supplies the tokenizer and the datasets, where the job's own are not on this machine."""

from collections.abc import Callable
from typing import Any

import torch

from megatron.hotpath.engine import Call
from megatron.hotpath.planner.rank.flags import Refusal

_LENGTH = 2**24  # samples, of which a dry run reads a few


def _reason(error: BaseException) -> str:
    if error.__cause__:
        return _reason(error.__cause__)
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


def build_tokenizer(call: Call, warn: Callable[[str], None]) -> None:
    """Use the job's tokenizer if it loads with no network, and else one of the size given."""
    settings = next(iter(call.arguments.values()))
    try:
        call.skip(call.function(*call.args, **call.kwargs))
    except Exception as error:
        size = getattr(settings, "padded_vocab_size", None) or settings.vocab_size
        if not size:
            raise Refusal(
                f"the {settings.tokenizer_type} does not load here ({_reason(error)}). "
                "Add --vocab-size N, with its number of tokens"
            ) from None
        warn(f"the {settings.tokenizer_type} does not load here, so its size is taken as {size:,}")
        settings.tokenizer_type, settings.vocab_size = "NullTokenizer", size


class _GptSamples(torch.utils.data.Dataset):
    """Zeros, in the keys and types of Megatron's `GPTDataset`."""

    def __init__(self, args: Any) -> None:
        length = args.seq_length
        self._sample = {
            **dict.fromkeys(("tokens", "labels", "position_ids"), torch.zeros(length).long()),
            "loss_mask": torch.ones(length),
        }
        if args.create_attention_mask_in_dataloader:
            self._sample["attention_mask"] = torch.zeros(1, length, length, dtype=torch.bool)

    def __len__(self) -> int:
        return _LENGTH

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._sample


def build_datasets(call: Call, args: Any, steps: int, warn: Callable[[str], None]) -> None:
    """Ask the script for a few mock samples. If it cannot give them, give it a GPT's."""
    batch = max(args.global_batch_size, getattr(args, "eval_global_batch_size", None) or 0)
    provider = next(iter(call.arguments.values()))
    try:
        call.skip(provider([2 * steps * batch] * 3))
    except Refusal:
        raise
    except Exception as error:
        # Only a checkout that has never run lacks this helper, and its mock samples are a GPT's.
        if "helpers_cpp" not in _reason(error):
            warn(f"the script has no mock data ({_reason(error)}), so it got a GPT's samples")
        call.skip([_GptSamples(args)] * 3)
