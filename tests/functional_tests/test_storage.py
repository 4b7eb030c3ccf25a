"""`hotpath storage` on real files, through Megatron's real loader.

Megatron is imported once: the command runs in this process or in forks of it, and under torchrun
in one test only.
"""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import msgspec
import numpy as np
import pytest

from megatron.hotpath.base.workers import call_in_child
from megatron.hotpath.commands import main, storage
from megatron.hotpath.formats.record import COUNTS, PHASES, Counts, Start, Step
from megatron.hotpath.storage.loader import Epoch, import_megatron
from megatron.hotpath.storage.machine import mounts_of
from tests import jobs
from tests.datasets import mapped, require_disk, write_dataset

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]

SHAPE = ["--seq-length", "1024", "--micro-batch-size", "2", "--epochs", "1", "--steps", "10"]
FLAGS = ["storage", "--data-path", "d", *SHAPE, "--compute-ms", "1"]


@pytest.fixture(autouse=True)
def dataset(tmp_path, monkeypatch):
    import_megatron()
    require_disk(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HOTPATH_ENABLE", raising=False)
    write_dataset(tmp_path / "d")


@pytest.fixture
def measure(capsys):
    def measure(*flags, base=FLAGS):
        code = main([*base, "--json", *map(str, flags)])
        return code, json.loads(capsys.readouterr().out)

    return measure


def as_ranks(nodes, *flags, folders=None):
    """Fork a rank for each entry of `nodes`. Returns their exit codes and all that they printed."""
    port, home = jobs.free_port(), Path.cwd()

    def rank_main(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(len(nodes)), GROUP_RANK=str(nodes[rank]))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        os.chdir(folders[nodes[rank]] if folders else home)
        with open(home / "out", "a") as sys.stdout, open(home / "err", "a") as sys.stderr:
            code = main(list(flags))
        os._exit(code)

    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=rank_main, args=(rank,)) for rank in range(len(nodes))]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
        process.kill()
    return [p.exitcode for p in ranks], Path("out").read_text(), Path("err").read_text()


@pytest.mark.parametrize("flags", [[], ["--num-workers", "0"], ["--no-mmap-bin-files"]])
def test_evicted_files_are_cold_in_every_epoch(measure, flags):
    code, result = measure("--epochs", 2, "--data-cache-path", "indices", *flags)
    assert (code, result["format"], result["verdict"]) == (0, 1, "cold")
    assert len(result["epochs"]) == 2
    for epoch in result["epochs"]:
        (node,) = epoch["nodes"]
        assert (node["evicted"], node["resident_bytes_before"]) == (True, 0)
        assert epoch["bytes_fetched"] >= epoch["bytes_asked"] == 10 * 2 * 1025 * 2
    assert json.loads(Path(result["summary_file"]).read_text()) == result
    assert not list(Path("indices").iterdir()) and not Path("d").exists()


def test_warm_files_are_contaminated_and_the_au_line_says_so(capsys):
    assert main([*FLAGS, "--no-evict"]) == 3
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].startswith("AU ") and "% (contaminated)" in lines[1]
    assert "100% of d.bin" in lines[2]
    assert any("storage server" in line for line in lines)
    assert main([*FLAGS, "--no-evict", "--allow-cached"]) == 0


def test_files_mapped_elsewhere_are_contaminated(measure):
    with mapped("d.bin"):
        code, result = call_in_child(measure)
    assert (code, result["verdict"]) == (3, "contaminated")
    assert "after eviction" in result["reasons"][0]


def test_another_reader_during_the_epoch_contaminates_it(measure, monkeypatch):
    write_dataset(Path("large"), 8000)
    read = Epoch.read

    def read_after_a_neighbour(self, rank):
        Path("large.bin").read_bytes()
        return read(self, rank)

    monkeypatch.setattr(Epoch, "read", read_after_a_neighbour)
    code, result = measure("--data-path", "large")
    assert (code, result["verdict"]) == (3, "contaminated")
    assert "another process" in result["reasons"][0]


def test_tmpfs_is_never_cold(measure):
    if not os.access("/dev/shm", os.W_OK) or not mounts_of(["/dev/shm"])[0].in_memory:
        pytest.skip("needs a tmpfs at /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        code, result = measure("--data-path", write_dataset(Path(folder, "d")))
    assert (code, result["verdict"]) == (3, "contaminated")
    assert "tmpfs" in result["reasons"][0]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to read a file as another user")
def test_another_users_files_are_unknown(measure):
    # This also imports all there is to import, from folders that may be closed to that user.
    assert measure("--num-workers", 0)[0] == 0

    def as_nobody():
        os.setuid(65534)
        return measure("--num-workers", 0, "--data-path", Path(folder, "d"))

    with tempfile.TemporaryDirectory() as folder:
        write_dataset(Path(folder, "d"))
        for path in (Path(folder), *Path(folder).iterdir()):
            path.chmod(0o755)
        code, result = call_in_child(as_nobody)
    (node,) = result["epochs"][0]["nodes"]
    if node["resident_bytes_before"] == 0:
        pytest.skip("this kernel's cachestat answers anyone, truthfully")
    assert (code, result["verdict"], node["evicted"]) == (3, "unknown", False)
    assert "Could not write hotpath-storage-" in result["warnings"][-1]


def test_au_matches_a_known_delay(measure, monkeypatch):
    from megatron.core.datasets.gpt_dataset import GPTDataset

    get = GPTDataset.__getitem__
    monkeypatch.setattr(GPTDataset, "__getitem__", lambda *args: time.sleep(0.4) or get(*args))
    # One worker delivers every 0.8 s. Times this long keep a busy machine's jitter out of it.
    _, result = measure("--num-workers", 1, "--compute-ms", 200, "--steps", 4)
    assert result["au_percent"] == pytest.approx(100 * 0.2 / 0.8, abs=3)


def test_blends_count_each_datasets_own_token_size(measure):
    write_dataset(Path("wide"), dtype=np.int32)
    code, result = measure("--data-path", 1, "d", 3, "wide")
    assert (code, result["epochs"][0]["bytes_asked"]) == (0, (5 * 2 + 15 * 4) * 1025)
    with mapped("wide.bin"):
        code, result = measure("--data-path", "d.idx", "wide")
    assert code == 3 and "wide.bin" in result["reasons"][0]


def test_random_reads_is_recommended_and_ends_the_amplification(measure):
    write_dataset(Path("large"), 8000)
    _, stock = measure("--data-path", "large", "--seq-length", 8192)
    if stock["epochs"][0]["amplification"] < 8:
        pytest.skip("this disk hardly reads ahead")
    assert stock["recommend_random_reads"]
    code, patched = measure(base=stock["next"].split()[1:])
    assert (code, patched["workload"]["random_reads"]) == (0, True)
    assert patched["epochs"][0]["amplification"] < stock["epochs"][0]["amplification"] / 2
    assert not patched["recommend_random_reads"]


def test_compute_time_from_a_recorded_run(measure):
    us = {"data": 9000, "forward": 4000, "backward": 6000, "optimizer": 2000, "checkpoint": 50000}
    spent, waits = [us.get(phase, 0) for phase in PHASES], [0] * len(PHASES)
    lines = [Start(time=0, first_step=1, rank=0, world_size=1, counts=COUNTS)]
    lines += [Step(step, step, spent, waits, Counts(microbatches=4)) for step in range(1, 9)]
    Path("rank-00000.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(lines))
    _, result = measure("--compute-from", ".", base=FLAGS[:-2])
    assert result["workload"]["compute_ms"] == pytest.approx(3)


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("d.bin", None, "d.bin is missing"),
        ("d.idx", None, "d.idx is missing"),
        ("d.bin", -1, "d.bin is cut short"),
        ("d.idx", -1, "d.idx is cut short"),
        ("d.idx", 0, "d.idx is cut short"),
    ],
)
def test_a_missing_or_cut_file_is_named(capsys, name, size, message):
    content = Path(name).read_bytes()
    Path(name).unlink() if size is None else Path(name).write_bytes(content[:size])
    assert main(FLAGS) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--strict", 3, "must be 5 times. Write one with --generate"),
        ("--compute-ms nan", 2, "--compute-ms must be"),
        ("--micro-batch-size 9999", 2, "two steps"),
        ("--data-path 0 d", 2, "weight"),
        ("--summary d.bin", 2, "--summary"),
        ("--summary nowhere/s.json", 2, "cannot write"),
        ("--generate 1MB", 2, "d.bin exists"),
        ("--generate 900PB --data-path new", 2, "free"),
    ],
)
def test_refusals_change_nothing(capsys, flags, code, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main([*FLAGS, *flags.split()]) == code
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_two_nodes_generate_together_and_measure_cold():
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    flags = [*FLAGS, "--data-path", "new/g", "--generate", "40MB", "--json"]
    codes, out, _ = as_ranks([0, 0, 1], *flags)
    nodes = json.loads(out)["epochs"][0]["nodes"]
    assert codes == [0, 0, 0]
    assert [(node["ranks"], node["evicted"]) for node in nodes] == [([0, 1], True), ([2], True)]
    assert sorted(os.listdir("new")) == ["g.bin", "g.idx"]
    data, dataset = Path("new/g.bin").read_bytes(), IndexedDataset("new/g")
    assert b"".join(dataset[index].tobytes() for index in range(len(dataset))) == data
    pieces = [data[at : at + 4096] for at in range(0, len(data), 1 << 20)]
    assert len(data) == 40_000_000 and len(set(pieces)) == len(pieces)
    assert all(len(zlib.compress(piece)) >= len(piece) for piece in pieces)


def test_a_file_cut_on_one_node_stops_all_with_one_message():
    write_dataset(Path("second/d"))
    os.truncate("second/d.bin", 100)
    codes, out, err = as_ranks([0, 1, 1], *FLAGS, folders=[".", "second"])
    assert (codes, out, len(err.splitlines())) == ([2, 2, 2], "", 1)
    assert "d.bin is cut short" in err and "on node 1 " in err


@pytest.mark.parametrize("method", ["build_indices", "read"])
def test_a_crash_on_one_rank_stops_all_with_one_message(monkeypatch, method):
    original = getattr(Epoch, method)
    monkeypatch.setattr(
        Epoch, method, lambda *args: os._exit(7) if os.environ["RANK"] == "0" else original(*args)
    )
    codes, _, err = as_ranks([0, 0], *FLAGS)
    assert (codes, err) == ([1, 1], "hotpath storage: a worker process died (exit code 7)\n")


def test_no_gloo_thread_is_left_to_abort_the_exit(monkeypatch):
    def keep(cluster, args):
        kept.append(cluster)  # as a traceback that a library stores does
        cluster.gather()
        print("during", gloo_threads() > 0)
        return 0

    def gloo_threads():
        return sum("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))

    def run_and_count(args, run=storage.main):
        run(args)
        time.sleep(0.2)  # /proc lists a thread for a moment after it was joined
        return gloo_threads()

    kept = []
    monkeypatch.setattr(storage, "_run", keep)
    monkeypatch.setattr(storage, "main", run_and_count)
    assert as_ranks([0, 0], *FLAGS)[:2] == ([0, 0], "during True\n" * 2)


def test_under_torchrun_the_second_node_alone_fails_the_run():
    """Each node has its own copy, as on local disks, and the second cannot evict its own."""
    shutil.copytree(".", "second")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(jobs.free_port())]
    with mapped("second/d.bin"):
        nodes = [
            subprocess.Popen(
                [*torchrun, "--node-rank", str(node), "-m", "megatron.hotpath", *FLAGS, "--json"],
                cwd=folder,
                env=jobs.environment(device=None),
                stdout=subprocess.PIPE,
                text=True,
            )
            for node, folder in enumerate([".", "second"])
        ]
        try:
            outputs = [node.communicate(timeout=300)[0] for node in nodes]
        finally:
            for node in nodes:
                node.terminate()
    assert all(node.returncode for node in nodes) and not outputs[1]
    result = json.loads(outputs[0])
    first, second = result["epochs"][0]["nodes"]
    assert (first["verdict"], first["evicted"], second["evicted"]) == ("cold", True, False)
    assert second["resident_bytes_before"] == os.path.getsize("d.bin")  # its .idx did go
    assert result["verdict"] == "contaminated" and result["reasons"][0].startswith("node 1 ")
