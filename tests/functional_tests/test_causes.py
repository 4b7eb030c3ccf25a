"""Skipped updates, compiles, hot experts, a slow start, a slow writer and bad ids in real jobs."""

import pytest

from megatron.hotpath.analysis.sources.records.reader import load_run
from tests import causes
from tests.causes import BAD_IDS, EVALUATES, EXPERTS, SAVES, train

TP = ["--tensor-model-parallel-size", 2]
EP = [*EXPERTS, "--expert-model-parallel-size", 2]
PP = ["--pipeline-model-parallel-size", 2]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    plants = {"slow_index": [0], "slow_disk": [0], "recompile": [1]}
    flags = ["--fp16", "--train-iters", 16, *SAVES]
    return train(tmp_path_factory.mktemp("causes"), plants, *flags)


def test_skipped_updates_are_those_of_megatrons_log_and_are_no_goodput(job):
    skipped = sum(map(int, job.logged("number of skipped iterations").values()))
    finding, seconds = job.report["found"]["skipped_updates"], job.report["seconds"]
    assert skipped > 10 and finding["evidence"].startswith(f"{skipped} of 16 updates")
    assert "--initial-loss-scale" in finding["advice"]
    assert seconds["skipped_updates"] > seconds["training"]


def test_one_rank_that_recompiles_is_named_with_the_function_and_the_reason(job):
    found = job.report["found"]
    assert found["recompile"]["ranks"] == [1] and "steps 5-16" in found["recompile"]["evidence"]
    for words in ("`padded`", "planted_causes.py:", "`length == "):
        assert words in found["recompile"]["evidence"]
    # Rank 0 may really be slower, since it computes while the compile takes a core.
    assert not any(1 in found[c]["ranks"] for c in found.keys() & {"straggler", "gc", "file_io"})
    # The 1st, 2nd, 4th and 8th compile of the function, and of its backward graph.
    assert (job.folder / "record/rank-00001.jsonl").read_text().count('"kind":"compile"') == 8


def test_a_slow_start_is_blamed_on_the_rank_that_builds_the_index(job):
    finding, parts = job.report["found"]["slow_start"], job.report["start_up"]
    assert finding["ranks"] == [0] and "indices, and rank 1 waited" in finding["evidence"]
    assert parts.keys() >= {"imports", "rendezvous", "kernels", "model", "dataset_index"}
    index = parts["dataset_index"]
    assert index["slowest_rank_seconds"] > 17 and index["wait_seconds"] > 7
    whole = sum(part["seconds"] for part in parts.values())
    assert whole == pytest.approx(job.report["seconds"]["start_up"], rel=0.2)


def assert_slow_writer(job, rank):
    finding, save = job.report["found"]["checkpoint"], job.report["save"]
    assert finding["ranks"] == [rank] and f"Rank {1 - rank} waited" in finding["evidence"]
    assert save["write"]["slowest_rank"] == rank and save["write"]["slowest_rank_seconds"] > 1.3
    assert save["state"]["seconds"] > 0 and save["waiting"]["seconds"] > 0.4


def test_a_slow_save_is_blamed_on_the_rank_that_writes(job):
    assert_slow_writer(job, 0)


def test_bad_ids_and_a_slow_writer_of_the_torch_format_under_tensor_parallelism(tmp_path):
    plants = {"bad_ids": [0], "slow_torch_save": [1]}
    job = train(tmp_path, plants, *TP, *SAVES, "--ckpt-format", "torch", "--train-iters", 8)
    assert [output.count(BAD_IDS) for output in job.outputs] == [1, 0] and len(job.losses) == 8
    assert f"step 5 has {BAD_IDS}: 2 of them, up to 50,000" in job.report["warnings"][0]
    assert_slow_writer(job, 1)
    assert "--async-save" not in job.report["found"]["checkpoint"]["advice"]


@pytest.mark.parametrize("dispatcher", ["alltoall", pytest.param("allgather", marks=slow)])
def test_hot_experts_are_no_straggler(tmp_path, dispatcher):
    flags = [*EP, "--moe-token-dispatcher-type", dispatcher, *EVALUATES, "--train-iters", 14]
    flags += ["--moe-router-load-balancing-type", "none"]
    job = train(tmp_path, {"hot_experts": [0, 1]}, *flags)
    found = job.report["found"]
    assert found["expert_imbalance"]["ranks"] == [0] and "straggler" not in found
    assert "aux_loss" in found["expert_imbalance"]["advice"] and "swap the node" not in str(found)
    # Each of a step's 8 * 64 tokens goes to two experts in each of two layers.
    assert (load_run(tmp_path / "record").counts["expert_tokens"].sum(axis=0) == 2048).all()


@slow
def test_a_slow_rank_among_balanced_experts_stays_a_straggler(tmp_path):
    job = train(tmp_path, {"slow_rank": [1]}, *EP, "--moe-token-dispatcher-type", "alltoall")
    assert job.report["found"]["straggler"]["ranks"] == [1]
    causes.assert_none_is_found(job)


@pytest.mark.parametrize(
    ("plants", "flags"),
    [
        pytest.param({"padding": [0]}, TP, id="tensor"),
        pytest.param({}, ["--fp16", "--initial-loss-scale", 2**18], id="fp16", marks=slow),
        pytest.param({}, PP, id="pipeline", marks=slow),
        pytest.param({}, EP, id="experts", marks=slow),
    ],
)
def test_a_healthy_job_has_none_of_these(tmp_path, plants, flags):
    job = train(tmp_path, plants, *flags, *SAVES, *EVALUATES)
    causes.assert_none_is_found(job)
    assert job.report["start_up"]["model"]["seconds"] > 0
