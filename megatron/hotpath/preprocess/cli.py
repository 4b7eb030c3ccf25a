"""The command line of tools/preprocess_data.py."""

import argparse
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from megatron.hotpath.errors import EXIT_FAILED, HotpathError
from megatron.hotpath.preprocess.arguments import parse
from megatron.hotpath.preprocess.encode import Encoder
from megatron.hotpath.preprocess.lines import find_inputs
from megatron.hotpath.preprocess.write import Dataset, write_datasets
from megatron.hotpath.render.as_json import print_json
from megatron.hotpath.render.document import Document, Table, printable
from megatron.hotpath.render.terminal import print_document

_TOKENIZER_FLAGS = ("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file", "vocab_size")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = parse(argv)
        paths = find_inputs(args.input)
        encoder = Encoder(args)
        started = time.monotonic()
        datasets = write_datasets(paths, args.output_prefix, encoder, args.workers)
    except (HotpathError, OSError) as error:
        print(f"preprocess_data.py: {printable(str(error))}", file=sys.stderr)
        return error.exit_code if isinstance(error, HotpathError) else EXIT_FAILED
    except KeyboardInterrupt:
        print("preprocess_data.py: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    document = _describe(args, datasets, time.monotonic() - started)
    (print_json if args.json else print_document)(document)
    return 0


def _describe(args: argparse.Namespace, datasets: list[Dataset], seconds: float) -> Document:
    train = ["torchrun", "--nproc-per-node", "2", "pretrain_gpt.py"]
    train += ["--data-path", datasets[0].prefix]
    for name in _TOKENIZER_FLAGS:
        if getattr(args, name) is not None:
            train += ["--" + name.replace("_", "-"), str(getattr(args, name))]
    rows = [(d.prefix, d.documents, d.empty_documents, d.tokens) for d in datasets]
    # Megatron keys that cache on the dataset's path, not on what it holds.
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
