"""The batch, pipelines and garbage collection, in real jobs against stock."""

import pytest

from tests import jobs
from tests.comparing import COUNT, GATE, PP, STOCK, TP, waits
from tests.functional_tests.test_other_scripts import both, lines, run

pytestmark = [pytest.mark.slow, pytest.mark.full]

ONE_WAIT = ["--hotpath-enable", "pipeline-waits"]


@pytest.mark.parametrize("length", [64, 1024])
def test_a_microbatch_is_one_broadcast_and_a_large_mask_another(tmp_path, length):
    flags = [*TP, "--eval-iters", 1, "--eval-interval", 2, "--eval-micro-batch-size", 2]
    flags += ["--seq-length", length, "--max-position-embeddings", length, "--train-iters", 2]
    stock, patched = both(tmp_path, "watch_the_batch", *flags, ranks=2)
    assert jobs.numbers(patched) == jobs.numbers(stock)
    assert lines(patched, "batch ") == lines(stock, "batch ")
    assert all("attention_mask" in line for line in lines(stock, "batch "))
    text, mask = 2 * length * (8 + 8 + 4 + 8), 2 * length**2
    sent = [text + mask] if length == 64 else [text, mask]
    assert set(lines(patched, "broadcast bytes")) == {f"broadcast bytes {sent}"}
    assert {line.count(",") + 1 for line in lines(stock, "broadcast bytes")} == {5}


def test_a_script_may_do_anything_with_a_batchs_mask(tmp_path):
    stock, patched = both(tmp_path, "edit_masks", *TP, ranks=2)
    plain = run(tmp_path / "plain", "nothing", *TP, ranks=2)
    assert jobs.numbers(patched) == jobs.numbers(stock) != jobs.numbers(plain)


def test_a_weight_that_leaves_the_buffer_still_gets_its_updates(tmp_path):
    stock, patched = both(tmp_path, "move_a_weight_out_of_its_buffer", "--train-iters", 6)
    assert jobs.numbers(patched) == jobs.numbers(stock)


def test_a_pipeline_waits_once(tmp_path):
    options = {"ranks": 2, "plan": COUNT, "audited": ONE_WAIT}
    stock, patched = both(tmp_path, "nothing", *PP, "--train-iters", 5, **options)
    assert jobs.numbers(patched) == jobs.numbers(stock) and waits(patched) == [{GATE: 1}] * 2


def test_a_pipeline_counts_the_samples_that_its_loss_function_reports(tmp_path):
    flags, options = [*PP, "--log-interval", 1], {"ranks": 2, "env": {"FROM_STEP": 1}}
    stock, patched = both(tmp_path, "report_samples", *flags, audited=ONE_WAIT, **options)
    assert patched.logged("consumed samples") == stock.logged("consumed samples")
    assert [int(n) for n in stock.logged("consumed samples").values()] == [2, 6, 12, 20]

    options["env"]["FROM_STEP"] = 3
    late = run(tmp_path / "late", "report_samples", *flags, *ONE_WAIT, check=False, **options)
    assert "did not in the first step" in late.outputs[1] and list(late.losses) == [1, 2]


def test_all_ranks_collect_garbage_in_the_same_steps(tmp_path):
    flags = ["--train-iters", 6]
    stock = run(tmp_path / "stock", "nothing", *flags, *STOCK, ranks=2)
    job = run(tmp_path / "ours", "make_garbage", *flags, "--hotpath-enable", "recommended", ranks=2)
    assert jobs.numbers(job) == jobs.numbers(stock)
    assert lines(job, "collected") == [f"collected {step} gate True" for step in (4, 5, 6)] * 2
    assert lines(job, "at the end") == ["at the end: True 0"] * 2


def test_megatrons_own_schedule_of_collections_stays(tmp_path):
    flags = ["--train-iters", 11, "--manual-gc", "--manual-gc-interval", 4]
    job = run(tmp_path, "make_garbage", *flags, "--hotpath-enable", "steady-gc")
    assert lines(job, "collected") == [f"collected {step} iteration True" for step in (4, 8)]
