"""tools/preprocess_data.py and tools/demo_corpus.py, with Megatron's real tokenizers and reader."""

import gzip
import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from megatron.hotpath.commands.preprocess_data import main
from megatron.hotpath.preprocess.arguments import NOT_IMPLEMENTED
from megatron.hotpath.preprocess.encode import Encoder
from tools import demo_corpus

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

NULL = ["--tokenizer-type", "NullTokenizer", "--vocab-size", "1000"]
TWO = b'{"text": "1 2 3"}\n{"text": "4 5"}\n'


@pytest.fixture
def run(tmp_path):
    def run(content, *flags):
        (tmp_path / "in.jsonl").write_bytes(content)
        paths = ["--input", str(tmp_path / "in.jsonl"), "--output-prefix", str(tmp_path / "out/c")]
        return main([*paths, "--workers", "2", *NULL, *flags])

    return run


def read(prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset = IndexedDataset(str(prefix))
    return [dataset[index].tolist() for index in range(len(dataset))]


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    "content",
    [
        TWO,
        TWO.rstrip(),
        gzip.compress(TWO),
        b"\xef\xbb\xbf" + TWO.replace(b"\n", b"\r\n"),
        b"\n" + TWO.replace(b"\n", b"\n \n"),
        TWO.replace(b"{", b"\xef\xbb\xbf{"),
    ],
    ids=["plain", "no-last-newline", "gzip", "windows", "blank-lines", "joined-boms"],
)
def test_reads_json_lines_as_people_save_it(run, tmp_path, content):
    assert run(content, "--append-eod") == 0
    assert read(tmp_path / "out/c_text_document") == [[1, 2, 3, 999], [4, 5, 999]]


def test_keys_lists_and_empty_documents(run, tmp_path, capsys):
    lines = b'{"a": ["1", "2 3"], "b": "7"}\n{"a": [], "b": "8"}\n'
    assert run(lines, "--json-keys", "a", "b", "--append-eod", "--json") == 0
    assert read(tmp_path / "out/c_a_document") == [[1], [2, 3, 999]]
    assert read(tmp_path / "out/c_b_document") == [[7, 999], [8, 999]]
    first = json.loads(capsys.readouterr().out)["datasets"][0]
    assert (first["documents"], first["empty_documents"], first["tokens"]) == (2, 1, 4)


def test_many_chunks_and_files_keep_their_order(tmp_path):
    rows = np.random.default_rng(0).integers(0, 70000, (3000, 60)).tolist()
    for part in range(3):
        texts = (" ".join(map(str, row)) for row in rows[part * 1000 : (part + 1) * 1000])
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
        (tmp_path / f"{part}.jsonl").write_text(lines)
    paths = ["--input", str(tmp_path / "*.jsonl"), "--output-prefix", str(tmp_path / "c")]
    assert main([*paths, *NULL, "--vocab-size", "70000", "--workers", "2"]) == 0
    assert read(tmp_path / "c_text_document") == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TWO * 9000 + b'{"text": "1', "line 18001: not JSON"),
        (TWO + b'\n{"body": "1"}', "line 4: no key 'text', only ['body']"),
        (TWO + b'{"text": null}', "line 3: 'text' is null"),
        (b'[{"text": "1"}]', "line 1: not a JSON object"),
        (TWO + b'{"text": "caf\xe9"}', "line 3: not UTF-8"),
        (b'{"text": "word"}', "line 1: the tokenizer refused"),
        (b'{"text": "70000"}', "line 1: a token id is outside"),
        (gzip.compress(TWO)[:-9], "cut short"),
        (TWO.decode().encode("utf-16"), "UTF-16"),
        (b"\n", "no text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_keeps_the_earlier_dataset(run, tmp_path, capsys, content, message):
    assert run(TWO) == 0
    before = contents(tmp_path / "out")
    assert run(content) == 2
    assert message in capsys.readouterr().err
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("failing_move", range(4))
def test_an_interrupt_while_moving_into_place_is_undone(run, tmp_path, monkeypatch, failing_move):
    assert run(TWO) == 0
    before, rename, moves = contents(tmp_path / "out"), Path.rename, iter(range(99))

    def interrupted(source, destination):
        rename(source, destination)
        if next(moves) == failing_move:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    assert run(TWO * 2) == 130
    assert contents(tmp_path / "out") == before


def test_a_dead_worker_fails_the_run(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Encoder, "encode_chunk", lambda self, chunk: os._exit(9))
    assert run(TWO) == 1
    assert "worker process died" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flag", NOT_IMPLEMENTED)
def test_other_upstream_flags_are_refused_by_name(run, capsys, flag):
    assert run(TWO, flag, "2") == 2
    assert f"{flag} is not implemented" in capsys.readouterr().err


def test_warns_of_a_stale_index_cache(run, tmp_path, capsys):
    (tmp_path / "out/c_text_document/cache").mkdir(parents=True)
    assert run(TWO) == 0
    assert "c_text_document/cache indexes" in capsys.readouterr().out


def test_the_demo_corpus_survives_its_own_tokenizer(tmp_path, capsys):
    from tokenizers import Tokenizer

    assert demo_corpus.main([str(tmp_path), "--json"]) == 0
    assert main(json.loads(capsys.readouterr().out)["next"].split()[2:]) == 0
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer/tokenizer.json"))
    documents = read(tmp_path / "corpus_text_document")
    assert {ids[-1] for ids in documents} == {tokenizer.token_to_id("<|endoftext|>")}
    assert [tokenizer.decode(ids) for ids in documents] == list(demo_corpus.documents())
    assert len(documents) > 200


def test_the_demo_replaces_only_its_own_corpus(tmp_path):
    assert [demo_corpus.main([str(tmp_path / "demo")]) for _ in range(2)] == [0, 0]
    (tmp_path / "corpus.jsonl").write_text("mine")
    assert demo_corpus.main([str(tmp_path)]) == 2
    assert (tmp_path / "corpus.jsonl").read_text() == "mine"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_job_leaves_nothing_behind(run, tmp_path, number):
    assert run(TWO) == 0
    before, pipe = contents(tmp_path / "out"), tmp_path / "pipe"
    os.mkfifo(pipe)

    def job():
        os.setpgrp()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.exit(run(b"", "--input", str(pipe)))

    process = multiprocessing.get_context("fork").Process(target=job)
    process.start()
    with open(pipe, "wb", buffering=0) as writer:
        writer.write(TWO * 50_000)  # returns once most of it has been tokenised
        os.killpg(process.pid, number)
    process.join()
    assert process.exitcode == 128 + number
    assert contents(tmp_path / "out") == before
