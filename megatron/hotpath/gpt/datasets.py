"""Build mock, single and blended GPT and SFT datasets with Megatron's builder, from its flags."""

import dataclasses
import glob
import importlib.util
import json
from pathlib import Path
from typing import Any

from megatron.core import parallel_state
from megatron.core.datasets import gpt_dataset
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.training import get_args, get_tokenizer, utils
from megatron.training.datasets import sft_dataset

from megatron.hotpath.base import console
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.gpt import stages

# The config fields whose names differ in `args`. Every other field has the same name there.
_FLAG_OF = {
    "random_seed": "seed",
    "sequence_length": "seq_length",
    "path_to_cache": "data_cache_path",
    "create_attention_mask": "create_attention_mask_in_dataloader",
    "fast_cache_load": "dataloader_fast_cache_load",
    "defer_npy_index_mmap": "dataloader_defer_npy_index_mmap",
    "inter_document_masking": "dataloader_inter_document_masking",
}
_PROVIDERS = "megatron.training.datasets.providers"  # from Core 0.21


def _config(args: Any) -> gpt_dataset.GPTDatasetConfig:
    fields = [f.name for f in dataclasses.fields(gpt_dataset.GPTDatasetConfig) if f.init]
    flags = {field: _FLAG_OF.get(field, field) for field in fields}
    values = {field: getattr(args, flag) for field, flag in flags.items() if hasattr(args, flag)}
    values["blend"], values["blend_per_split"] = utils.get_blend_and_blend_per_split(args)
    values["tokenizer"] = get_tokenizer()
    values["sequence_parallel_size"] = args.tensor_model_parallel_size * args.sequence_parallel
    if args.per_dataset_sequences_path:
        counts = Path(args.per_dataset_sequences_path).read_bytes()
        values["sequences_per_dataset"] = json.loads(counts)
    return gpt_dataset.GPTDatasetConfig(**values)


def _stop_if_files_are_missing(config: gpt_dataset.GPTDatasetConfig, sft: bool) -> None:
    """Stop the job and name a missing data file, which Megatron's assertion does not."""
    endings = [""] if sft else [".idx", ".bin"]
    for blend in filter(None, [config.blend, *(config.blend_per_split or [])]):
        for path in (prefix + ending for prefix in blend[0] for ending in endings):
            is_pattern = sft and glob.has_magic(path)  # Hugging Face's loader expands it
            if "://" not in path and not Path(path).is_file() and not is_pattern:
                hint = "a data path is the prefix of a .bin and an .idx file, with no ending"
                if sft:
                    hint = "with --sft, a data path is a JSON Lines file of conversations"
                console.stop(UsageError(f"{path!r} does not exist; {hint}"))


def _dataset_class(args: Any) -> Any:
    if not args.sft:
        return gpt_dataset.MockGPTDataset if args.mock_data else gpt_dataset.GPTDataset
    return sft_dataset.MockSFTDataset if args.mock_data else sft_dataset.SFTDataset


def build_datasets(sizes: list[int | None], vp_stage: int | None = None) -> list[Any]:
    args = get_args()
    config = _config(args)
    if args.rank == 0:  # one rank is enough, and a blend can have many files
        _stop_if_files_are_missing(config, args.sft)
    if args.sft and importlib.util.find_spec(_PROVIDERS):  # SFT has a config of its own there
        return list(importlib.import_module(_PROVIDERS).build_gpt_datasets(sizes, vp_stage))

    def reads_data() -> bool:
        first_in_tp_group = parallel_state.get_tensor_model_parallel_rank() == 0
        return first_in_tp_group and stages.reads_data(vp_stage)

    kind = _dataset_class(args)
    return list(BlendedMegatronDatasetBuilder(kind, sizes, reads_data, config).build())


# Megatron must call `build_datasets` on every rank, because the builder has barriers.
build_datasets.is_distributed = True  # type: ignore[attr-defined]
