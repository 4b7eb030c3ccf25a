"""Describe the datasets that tools/preprocess_data.py has written."""

import argparse
import shlex
from pathlib import Path

from megatron.hotpath.preprocess.write import Dataset
from megatron.hotpath.reports.document import Document, Table

_TOKENIZER_FLAGS = ("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file", "vocab_size")


def describe(args: argparse.Namespace, datasets: list[Dataset], seconds: float) -> Document:
    train = ["torchrun", "--nproc-per-node", "2", "pretrain_gpt.py"]
    train += ["--data-path", datasets[0].prefix]
    for name in _TOKENIZER_FLAGS:
        if getattr(args, name) is not None:
            train += ["--" + name.replace("_", "-"), str(getattr(args, name))]
    rows = [(d.prefix, d.documents, d.empty_documents, d.tokens) for d in datasets]
    # Megatron looks up its cached indices by the dataset's path, not by its contents.
    caches = [Path(dataset.prefix, "cache") for dataset in datasets]
    return Document(
        title=f"Tokenised {datasets[0].documents:,} documents in {seconds:.1f} s",
        tables=[Table("", ("Dataset (.bin and .idx)", "Documents", "Empty", "Tokens"), rows)],
        warnings=[
            f"{cache} indexes the dataset that was here before. If the text or the tokenizer "
            "changed, delete it (and any --data-cache-path): training would reuse it."
            for cache in caches
            if cache.is_dir()
        ],
        next_command=f"{shlex.join(train)} ...",
        data={"datasets": datasets, "seconds": seconds},
    )
