"""Turn lines of JSON into token ids, with Megatron's own tokenizers."""

import argparse
import json
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.quiet import quietly
from megatron.hotpath.preprocess.lines import Chunk


@dataclass(frozen=True)
class Tokens:
    """The token ids of the text under one JSON key of one line."""

    ids: np.ndarray
    lengths: list[int]  # of each sequence: one for a string, several for a list of strings


class EncodedChunk(NamedTuple):
    documents: list[list[Tokens]]  # for each document, the tokens of each key
    bytes_read: int  # of all the inputs, up to the end of this chunk


class Encoder:
    def __init__(self, args: argparse.Namespace) -> None:
        from megatron.core.datasets.indexed_dataset import DType

        self.keys: list[str] = args.json_keys
        self.tokenizer = _load_tokenizer(args)
        self.dtype = DType.optimal_dtype(self.tokenizer.vocab_size)
        self.eod: int | None = None
        if args.append_eod:
            self.eod = getattr(self.tokenizer, "eod", None)
            if self.eod is None:
                raise UsageError("--append-eod: this tokenizer has no end-of-document token")

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        """Tokenise each line that is not blank. A bad line raises an error with its number."""
        documents = []
        for number, line in enumerate(chunk.lines, chunk.first_line):
            # Files joined with `cat` have byte order marks in the middle too.
            line = line.removeprefix("\ufeff")
            if not line.strip():
                continue
            try:
                record = _parse(line)
                documents.append([self._encode(_texts(record, key)) for key in self.keys])
            except UsageError as error:
                raise UsageError(f"{chunk.path}, line {number}: {error}") from None
        return EncodedChunk(documents, chunk.bytes_read)

    def _encode(self, texts: list[str]) -> Tokens:
        try:
            sequences = [list(ids) for ids in map(self.tokenizer.tokenize, texts) if len(ids)]
        except Exception as error:  # each tokenizer library raises its own types
            raise UsageError(f"the tokenizer refused the text: {error}") from None
        if not sequences:
            return Tokens(np.empty(0, self.dtype), [])
        if self.eod is not None:
            sequences[-1].append(self.eod)
        wide = np.concatenate(sequences)
        ids = wide.astype(self.dtype)
        if not np.array_equal(ids, wide):
            raise UsageError(f"a token id is outside the vocabulary of {self.tokenizer.vocab_size}")
        return Tokens(ids, [len(sequence) for sequence in sequences])


def _load_tokenizer(args: argparse.Namespace) -> Any:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # those threads would not survive a fork
    # Otherwise every worker warns that a document is longer than some model's context.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    needs_model = args.tokenizer_type in ("HuggingFaceTokenizer", "TikTokenizer")
    if args.tokenizer_model is None and (needs_model or "SentencePiece" in args.tokenizer_type):
        raise UsageError(f"{args.tokenizer_type} needs --tokenizer-model")
    if args.vocab_size is None and args.tokenizer_type == "NullTokenizer":
        raise UsageError("NullTokenizer needs --vocab-size")
    try:
        with quietly():
            from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer

            # Only a model needs a padded vocabulary.
            return build_tokenizer(argparse.Namespace(**vars(args) | {"pad_vocab_size": False}))
    except Exception as error:
        reason = " ".join(str(error).split())
        if "'AutoTokenizer' is not defined" in reason:  # how Megatron fails without the package
            reason = "it needs `pip install transformers`"
        raise UsageError(f"cannot load the {args.tokenizer_type}: {reason}") from None


def _parse(line: str) -> dict[str, Any]:
    try:
        line.encode()
        record = json.loads(line)
    except UnicodeEncodeError as error:
        raise UsageError(f"not UTF-8 at column {error.start + 1}") from None
    except json.JSONDecodeError as error:
        raise UsageError(
            f"not JSON at column {error.pos + 1} ({error.msg}). Each line must be one whole object"
        ) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"cannot be parsed: {error}") from None
    if not isinstance(record, dict):
        raise UsageError('not a JSON object. Each line must look like {"text": "..."}')
    return record


def _texts(record: dict[str, Any], key: str) -> list[str]:
    if key not in record:
        raise UsageError(f"no key {key!r}, only {list(record)[:10]}. See --json-keys")
    value = record[key]
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise UsageError(f"{key!r} is {json.dumps(value)[:40]}, not text")
    return texts
