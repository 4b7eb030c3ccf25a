"""Writes conversations and a tokenizer for --sft, and returns the flags that train on them."""

import json
import random
from pathlib import Path

from tests import jobs

# Megatron reads conversations with Hugging Face's datasets. The rest of its needs are installed.
_DATASETS = """
    datasets==5.2.0 dill==0.4.1 multiprocess==0.70.19 pandas==3.1.2 pyarrow==27.0.0
    python-dateutil==4.0.0 tzdata==2026.6 xxhash==4.1.0
""".split()


def environment(folder):
    """Return the options of `jobs.environment` that let a job read conversations, offline."""
    library = jobs.fetched("sft-libraries", "--no-deps", *_DATASETS)
    return {"first": [library], "HF_HUB_OFFLINE": 1, "HF_HOME": Path(folder) / "huggingface"}


def _write_tokenizer(folder, words):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokens = {word: number for number, word in enumerate(["<unk>", "</s>", *words])}
    tokenizer = Tokenizer(models.WordLevel(tokens, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def flags(folder, seq_length=64, vocabulary=256, samples=64):
    """Write the data into `folder`. Each sample packs two to five uneven conversations."""
    folder, draw = Path(folder), random.Random(0)
    words = [f"w{number}" for number in range(vocabulary - 2)]
    _write_tokenizer(folder / "tokenizer", words)

    def message(role):
        text = draw.choices(words, k=draw.randint(1, seq_length // 8))
        return {"role": role, "content": " ".join(text) + " "}

    with open(folder / "conversations.jsonl", "w") as file:
        for _ in range(samples):
            roles = ["system", "user", "assistant"] * draw.randint(2, 5)
            print(json.dumps({"messages": list(map(message, roles))}), file=file)
    return [
        *("--sft", "--data-path", folder / "conversations.jsonl", "--split", "100,0,0"),
        *("--tokenizer-type", "SFTTokenizer", "--tokenizer-model", folder / "tokenizer"),
        *("--sft-tokenizer-prompt-format", "identity", "--no-create-attention-mask-in-dataloader"),
        *("--seq-length", seq_length, "--max-position-embeddings", seq_length),
    ]
