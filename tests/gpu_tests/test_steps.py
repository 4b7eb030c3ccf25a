"""Patched against stock: every loss and gradient norm, bit for bit, and the waits in a step."""

import json

import numpy as np
import pytest

from megatron.hotpath.analysis.diagnosis.diagnose import diagnose
from megatron.hotpath.analysis.sources.records.reader import load_run
from tests import comparing, jobs
from tests.comparing import CLIP, SAMPLES
from tests.gpu_tests import gpu

BASE = [*comparing.BASE, "--exit-duration-in-mins", 60]
BF16 = [*BASE, "--bf16"]


def compare(folder, *flags, first_steady=3, **options):
    """Returns each rank's steady steps, stock and patched."""
    stock, patched = gpu.stock_and_patched(folder, *flags, **options)
    assert all(step["grad_norm"] > CLIP and step["loss"] > 1 for step in stock.steps[-1])
    assert jobs.numbers(patched) == jobs.numbers(stock)
    steady = [[steps[first_steady - 1 : -1] for steps in job.steps] for job in (stock, patched)]
    assert all(steps for side in steady for steps in side)
    return steady


def assert_one_wait(stock, patched, microbatches=4):
    for before, after in zip(stock, patched, strict=True):
        # At the least, stock reads each loss twice and the three numbers after the update.
        assert min(step["runtime_waits"] for step in before) >= 2 * microbatches + 3
        for step in after:
            assert (step["runtime_waits"], step["waits"]) == (1, {gpu.GATE: 1})
            assert step["pageable_reads"] <= 1 and step["file_calls"] == 0


@pytest.mark.parametrize("layers", gpu.LAYERS)
@pytest.mark.parametrize("precision", [[], ["--bf16"]], ids=["fp32", "bf16"])
def test_one_gpu(tmp_path, layers, precision):
    flags = [*BASE, *precision, *jobs.OVERLAP, "--nvtx-ranges", "--num-workers", 1]
    assert_one_wait(*compare(tmp_path, *flags, layers=layers))


@pytest.mark.parametrize("recipe", ["delayed", "tensorwise"])
def test_fp8(tmp_path, recipe):
    flags = [*BF16, *jobs.OVERLAP, "--fp8-format", "hybrid", "--fp8-recipe", recipe]
    flags += ["--normalization", "RMSNorm", "--position-embedding-type", "rope", "--swiglu"]
    assert_one_wait(*compare(tmp_path, *flags, layers="engine"))


@pytest.mark.parametrize(
    ("layers", "kind"), [("local", "local"), ("engine", "local"), ("engine", "transformer_engine")]
)
def test_graphs_of_layers(tmp_path, layers, kind):
    flags = [*BF16, *jobs.OVERLAP, "--cuda-graph-impl", kind, "--train-iters", 7]
    assert_one_wait(*compare(tmp_path, *flags, layers=layers, first_steady=5))


@pytest.mark.parametrize(
    ("layers", "more"),
    [("local", []), ("engine", []), ("engine", ["--optimizer-cuda-graph"])],
    ids=["local", "engine", "engine-and-optimizer"],
)
def test_a_graph_of_the_whole_step(tmp_path, layers, more):
    flags = [*BF16, *jobs.OVERLAP, "--cuda-graph-impl", "full_iteration", *more, "--train-iters", 7]
    assert_one_wait(*compare(tmp_path, *flags, layers=layers, first_steady=5))
    record = load_run(tmp_path / "patched/tb", range(5, 8))
    assert record.on_device and (record.counts["microbatches"] == 4).all()
    assert (record.phase_ms["forward"] > 0).all() and (record.wait_ms["gate"] > 0).all()
    assert any("Backward counts as forward" in warning for warning in diagnose(record).warnings)


@pytest.mark.parametrize("layers", gpu.LAYERS)
def test_data_parallel_on_real_text(tmp_path, layers):
    gpu.need(layers, ranks=2)
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(tmp_path / "manual.bin"), dtype=np.uint16)
    for page in sorted(jobs.ROOT.glob("docs/*.md")):
        text = np.frombuffer(page.read_bytes(), np.uint8)  # a byte is a token
        builder.add_document(text, [len(text)])
    builder.finalize(str(tmp_path / "manual.idx"))

    flags = [flag for flag in BF16 if flag != "--mock-data"]
    flags += [*jobs.OVERLAP, "--data-path", tmp_path / "manual", "--split", "1,0,0"]
    flags += ["--train-iters", 20, "--lr", 5e-3]
    stock, patched = compare(tmp_path, *flags, layers=layers, ranks=2)
    assert_one_wait(stock, patched, microbatches=2)
    assert patched[0][-1]["loss"] < patched[0][0]["loss"] - 0.5  # it falls by about 1


@pytest.mark.parametrize(("layers", "more"), [("local", []), ("engine", ["--sequence-parallel"])])
def test_tensor_parallel(tmp_path, layers, more):
    flags = [*BF16, "--tensor-model-parallel-size", 2, *more, "--train-iters", 5]
    assert_one_wait(*compare(tmp_path, *flags, layers=layers, ranks=2))


def test_pipeline_parallel_with_its_waits_removed(tmp_path):
    flags = [*BF16, *comparing.PP, "--train-iters", 5]
    options = {"layers": "engine", "ranks": 2, "ours": ["--hotpath-enable", "pipeline-waits"]}
    assert_one_wait(*compare(tmp_path, *flags, **options))


def test_pipeline_parallel(tmp_path):
    stock, patched = compare(tmp_path, *BF16, *comparing.PP, "--train-iters", 5, ranks=2)
    for before, after in zip(stock, patched, strict=True):
        # docs/patches.md lists what a pipeline keeps.
        kept = {site: n for site, n in before[0]["waits"].items() if site in (gpu.P2P, SAMPLES)}
        assert before[0]["runtime_waits"] > sum(kept.values()) + 3
        for step in after:
            assert step["waits"] == kept | {gpu.GATE: 1}
            assert step["runtime_waits"] == sum(kept.values()) + 1


@pytest.mark.parametrize("layers", gpu.LAYERS)
def test_experts(tmp_path, layers):
    flags = [*BF16, *jobs.OVERLAP, "--num-experts", 2, "--expert-model-parallel-size", 2]
    flags += ["--disable-bias-linear", "--moe-token-dispatcher-type", "alltoall"]
    _, patched = compare(tmp_path, *flags, "--train-iters", 5, layers=layers, ranks=2)
    # The dispatcher waits for the token counts, in each of 2 layers and 2 microbatches.
    assert {step["runtime_waits"] for steps in patched for step in steps} == {2 * 2 + 1}


def test_a_script_finds_the_batchs_mask_on_the_host_and_its_own(tmp_path):
    options = {
        "script": jobs.ROOT / "tests/functional_tests/meddling.py",
        "env": {"MEDDLE": "edit_masks"},
    }
    compare(tmp_path, *BF16, **options)


@pytest.mark.parametrize(
    ("layers", "more"),
    [("engine", []), ("local", ["--no-create-attention-mask-in-dataloader"])],
    ids=["a-batchs-mask", "the-layers-mask"],
)
def test_a_long_sequence_takes_no_more_memory_than_on_stock(tmp_path, layers, more):
    flags = [*BF16, "--seq-length", 8192, "--max-position-embeddings", 8192, "--train-iters", 3]
    ran = gpu.stock_and_patched(
        tmp_path, *flags, *more, "--global-batch-size", 4, layers=layers, values=False
    )
    stock, patched = (
        json.loads((job.folder / "probe-0.json").read_text())["peak_bytes"] for job in ran
    )
    assert 8192**2 < patched < stock + 2**20
