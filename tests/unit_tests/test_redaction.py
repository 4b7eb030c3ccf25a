import sys

import pytest

from megatron.hotpath.base.redaction import without_own_secrets

VARIABLES = {
    "HF_TOKEN": "hf_abc/def+ghi",
    "AWS_SECRET_ACCESS_KEY": "wJalrXUtnFEMI",
    "MY_PASSWORD": "pw1",
    "DATABASE_URL": "postgres://me:tiger-lily@db/x",
    "TOKENIZERS_PARALLELISM": "false",
    "TOKENIZER_MODEL": "/models/gpt2",
    "USE_AUTH": "1",
    "PWD": "/project",
}


@pytest.fixture(autouse=True)
def secrets(monkeypatch):
    monkeypatch.setattr("os.environ", VARIABLES)
    monkeypatch.setattr(
        sys,
        "argv",
        [
            "x",
            "--access-key",
            "AKIA1234",
            "--api-key=sk-999999",
            "--moe-token-dispatcher-type",
            "alltoall",
        ],
    )


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        (
            "403 for url: https://b.example/x?X-Amz-Signature=s&a=b now",
            "403 for url: https://b.example/x?# now",
        ),
        ("with url: /b/x?sig=abc (Caused by", "with url: /b/x?# (Caused by"),
        ("https://b.example/x?abcdef", "https://b.example/x?#"),
        ("postgres://me:p@ss/w?rd@db/x failed", "postgres://#@db/x failed"),
        ("bad hf_abc/def+ghi, or hf_abc%2Fdef%2Bghi", "bad #, or #"),
        ("xwJalrXUtnFEMIx 'pw1' pw12", "x#x '#' pw12"),
        ("tiger-lily is wrong", "# is wrong"),
        ("AKIA1234 sk-999999", "# #"),
        ("{'Authorization': 'Bearer abc.def'}", "{'Authorization': 'Bearer #'}"),
        ("host=db password=abc user=me", "host=db password=# user=me"),
    ],
)
def test_secrets_go(text, kept):
    assert without_own_secrets(text) == kept.replace("#", "[redacted]")


@pytest.mark.parametrize(
    "text",
    [
        "Rank 1 found NaN in bucket #0; is it false? See https://pytorch.org/docs/cuda.html#env",
        "No such file: '/models/gpt2' in /project",
        "the alltoall dispatcher failed",
        "KeyError: 'token', expected num_tokens=5",
    ],
)
def test_ordinary_errors_stay_whole(text):
    assert without_own_secrets(text) == text
