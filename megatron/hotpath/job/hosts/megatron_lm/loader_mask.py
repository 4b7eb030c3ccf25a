"""No attention mask from the loader, unless it differs from sample to sample.

By default each sample carries a causal mask, 64 MiB at a length of 8K, which is collated, pinned
and copied to the GPU. We load from a copy of the dataset that makes none, and put a shared one that
is already on the device into each batch. So a script that does look at the mask finds the same
values, and Megatron's settings, which go into checkpoints, stay as they were.
"""

import copy
import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader, default_collate

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.step import masks

_DATASETS = "megatron.core.datasets"
_BLEND = f"{_DATASETS}.blended_dataset.BlendedDataset"
_PLAIN = (f"{_DATASETS}.gpt_dataset.GPTDataset", f"{_DATASETS}.gpt_dataset.MockGPTDataset")
_PER_SAMPLE = ("reset_attention_mask", "inter_document_masking")


def _without_mask(dataset: Any) -> Any:
    """None unless every sample's mask is the causal one. A subclass's may be anything."""
    kind = f"{type(dataset).__module__}.{type(dataset).__name__}"
    if kind == _BLEND:
        parts = list(map(_without_mask, dataset.datasets))
        if any(part is None for part in parts):
            return None
        dataset = copy.copy(dataset)
        dataset.datasets = parts
        return dataset
    if kind not in _PLAIN or not dataset.config.create_attention_mask:
        return None
    if any(getattr(dataset.config, name, False) for name in _PER_SAMPLE):
        return None
    dataset = copy.copy(dataset)
    dataset.config = copy.copy(dataset.config)
    dataset.config.create_attention_mask = False
    return dataset


class _Batches:
    def __init__(self, loaded: Iterator[dict[str, Any]]) -> None:
        self._loaded = loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loaded"), name)

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> dict[str, Any]:
        batch = {}
        for key, value in next(self._loaded).items():
            batch[key] = value
            if key == "labels":  # the mask's place among the keys
                samples, length = value.shape
                batch["attention_mask"] = masks.causal((samples, 1, length, length))
        return batch


class _Loader(DataLoader[Any]):
    def __iter__(self) -> Any:
        return _Batches(super().__iter__())


def _replace(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def build_pretraining_data_loader(dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if (lighter := _without_mask(dataset)) is not None:
            loader = original(lighter, *args, **kwargs)
            if type(loader) is DataLoader and loader.collate_fn is default_collate:
                loader.__class__ = _Loader
                return loader
        return original(dataset, *args, **kwargs)

    return build_pretraining_data_loader


SWAP = Swap(
    "megatron.training.training:build_pretraining_data_loader",
    _replace,
    parameters=("dataset",),
    provides="sparing the loader the mask",
    aliases=False,
)
