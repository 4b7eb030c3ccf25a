"""Tokenise in parallel and write in order, through Megatron's dataset builder."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.progress import byte_progress
from megatron.hotpath.base.staging import staged
from megatron.hotpath.base.workers import map_in_order
from megatron.hotpath.preprocess.encode import Encoder
from megatron.hotpath.preprocess.lines import read_chunks, total_bytes


@dataclass
class Dataset:
    key: str
    prefix: str  # what --data-path takes
    documents: int = 0
    empty_documents: int = 0
    tokens: int = 0

    def file(self, suffix: str) -> Path:
        return Path(self.prefix + suffix)


def write_datasets(
    paths: Sequence[str], output_prefix: str, encoder: Encoder, workers: int
) -> list[Dataset]:
    """Write one dataset for each JSON key. After an error, the earlier files are unchanged."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    datasets = [Dataset(key, f"{output_prefix}_{key}_document") for key in encoder.keys]
    targets = [dataset.file(suffix) for suffix in (".bin", ".idx") for dataset in datasets]
    with staged(targets) as stage, contextlib.ExitStack() as stack:
        builders = [
            IndexedDatasetBuilder(str(stage / dataset.file(".bin").name), dtype=encoder.dtype)
            for dataset in datasets
        ]
        for builder in builders:
            stack.callback(builder.data_file.close)
        show = stack.enter_context(byte_progress("Tokenising", total_bytes(paths)))
        chunks = map_in_order(encoder.encode_chunk, read_chunks(paths), workers)
        for documents, bytes_read in stack.enter_context(contextlib.closing(chunks)):
            for document in documents:
                for dataset, builder, tokens in zip(datasets, builders, document, strict=True):
                    builder.add_document(tokens.ids, tokens.lengths)
                    dataset.documents += 1
                    dataset.empty_documents += not tokens.lengths
                    dataset.tokens += tokens.ids.size
            show(bytes_read)
        for dataset, builder in zip(datasets, builders, strict=True):
            if not dataset.tokens:  # Megatron cannot open an empty .bin
                raise UsageError(f"the input has no text under {dataset.key!r}")
            builder.finalize(str(stage / dataset.file(".idx").name))
    return datasets
