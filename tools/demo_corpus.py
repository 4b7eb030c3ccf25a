"""Write a small English corpus and a tokenizer for it, with no network.

    python tools/demo_corpus.py OUT_DIR

The text is Python's own help topics. Writes OUT_DIR/corpus.jsonl and OUT_DIR/tokenizer.
"""

import argparse
import json
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from megatron.hotpath.base.errors import EXIT_USAGE
from megatron.hotpath.base.text import printable
from megatron.hotpath.reports import Document, show

VOCABULARY = 2048  # a multiple of 128, so Megatron adds no padding
END_OF_DOCUMENT = "<|endoftext|>"
# Megatron splits by document, so even a 1% validation set needs hundreds of them.
DOCUMENT_CHARACTERS = 1000


def documents() -> Iterator[str]:
    """Yield documents made of consecutive paragraphs, using each paragraph only once.

    The topics quote each other, and a repeat would leak training text into the validation set.
    """
    seen = set()
    for _, topic in sorted(topics.items()):
        run: list[str] = []
        for paragraph in re.split(r"\n\s*\n", topic.strip()):
            if paragraph not in seen:
                seen.add(paragraph)
                run.append(paragraph)
            if sum(map(len, run)) >= DOCUMENT_CHARACTERS:
                yield "\n\n".join(run)
                run = []
        if run:
            yield "\n\n".join(run)


def train_tokenizer(texts: list[str], directory: Path) -> int:
    """Train a byte-level BPE tokenizer, save it, and return the size of its vocabulary."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=[END_OF_DOCUMENT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    (directory / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_DOCUMENT}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return int(tokenizer.get_vocab_size())


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out_dir", type=Path, metavar="OUT_DIR")
    parser.add_argument("--json", action="store_true", help="print JSON alone")
    args = parser.parse_args(argv)
    corpus, tokenizer = args.out_dir / "corpus.jsonl", args.out_dir / "tokenizer"
    marker = args.out_dir / ".demo-corpus"
    texts = list(documents())
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    try:
        # These names are common, and may be somebody's real corpus and tokenizer.
        if not marker.exists() and (corpus.exists() or tokenizer.exists()):
            raise FileExistsError(f"{args.out_dir} holds other data: choose another directory")
        tokenizer.mkdir(parents=True, exist_ok=True)
        marker.touch()
        entries = train_tokenizer(texts, tokenizer)
        corpus.write_text(lines)
    except OSError as error:
        print(f"demo_corpus.py: {printable(str(error))}", file=sys.stderr)
        return EXIT_USAGE
    command = ["python", "tools/preprocess_data.py", "--input", str(corpus), "--append-eod"]
    command += ["--output-prefix", str(args.out_dir / "corpus")]
    command += ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", str(tokenizer)]
    document = Document(
        title=f"Wrote {len(texts)} documents of Python's help and a tokenizer of {entries} entries",
        next_command=shlex.join(command),
        data={"corpus": corpus, "tokenizer": tokenizer, "documents": len(texts)},
    )
    show(document, as_json=args.json)
    return 0


if __name__ == "__main__":
    sys.exit(main())
