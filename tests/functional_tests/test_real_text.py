"""From JSON Lines to a falling loss, with the commands that a user types."""

import subprocess
import sys

import pytest

from tests import jobs

pytestmark = pytest.mark.slow


def tool(name, *flags):
    command = [sys.executable, jobs.ROOT / "tools" / name, *map(str, flags)]
    subprocess.run(command, env=jobs.environment(), check=True, capture_output=True)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    tokenizer = [
        "--tokenizer-type",
        "HuggingFaceTokenizer",
        "--tokenizer-model",
        folder / "tokenizer",
    ]
    tool("demo_corpus.py", folder)
    files = ["--input", folder / "corpus.jsonl", "--output-prefix", folder / "corpus"]
    tool("preprocess_data.py", *files, "--append-eod", "--workers", 1, *tokenizer)
    return folder / "corpus_text_document", tokenizer


def test_the_loss_falls_on_a_blend(tmp_path, corpus):
    prefix, tokenizer = corpus
    flags = [*jobs.MODEL, *tokenizer, "--train-iters", 40, "--lr", 5e-3, "--split", "1,0,0"]
    job = jobs.run(tmp_path, *flags, "--data-path", 0.3, prefix, 0.7, prefix, torchrun=True)
    assert "BlendedDataset" in job.output
    assert float(job.losses[40]) < float(job.losses[1]) - 1
