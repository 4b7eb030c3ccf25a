"""A NaN on one rank of two never reaches the weights, and no rank is left waiting."""

import re

import pytest

from tests.comparing import STOCK
from tests.functional_tests.planting import plant


def complaints(job):
    return re.findall(r"(?:ERROR|WARNING):megatron.core.rerun_state_machine:.*", job.output)


def test_a_transient_nan_in_the_loss_ends_as_upstream_ends_it(tmp_path):
    stock = plant(tmp_path / "stock", "loss 1 3 once", *STOCK)
    patched = plant(tmp_path / "patched", "loss 1 3 once")
    assert patched.codes == stock.codes == [17, 17]
    assert patched.finite == [True, True]
    assert patched.tracked == stock.tracked and "rank=1" in patched.tracked[0]
    assert complaints(patched) == complaints(stock) != []


def test_stock_carries_on_a_diagnosis_that_a_patched_run_began(tmp_path):
    flags = ["--save", "saved", "--load", "saved", "--save-interval", 100]
    first = plant(tmp_path, "bucket 0 3 always", *flags)
    assert (first.codes, first.finite) == ([16, 16], [True, True])
    assert "rank=0" in first.tracked[0] and "NaN in local grad" in first.tracked[0]

    # It can only say this on meeting the failed call again, under the identity that we saved.
    second = plant(tmp_path, "bucket 0 3 always", *flags, *STOCK)
    assert "Got rescheduled on the same GPU" in second.outputs[0]
    assert second.codes == [16, 16]


@pytest.mark.parametrize("where", ["loss", "bucket"])
def test_the_first_step_is_checked(tmp_path, where):
    job = plant(tmp_path, f"{where} 1 1 always", "--save", "saved", "--save-interval", 100)
    assert (job.codes, job.finite) == ([17, 17], [True, True])
    assert all("failed on rank 1" in output for output in job.outputs)
    assert len(job.tracked) == 1 and "rank=1" in job.tracked[0]
    assert not list(tmp_path.glob("saved/iter*"))


def test_upstream_lets_a_nan_in_the_first_step_into_the_weights(tmp_path):
    job = plant(tmp_path, "bucket 0 1 always", *STOCK, "--train-iters", 1, ranks=1)
    assert (job.codes, job.finite) == ([0], [False])


@pytest.mark.parametrize("spike", [0, 1], ids=["on-another-rank", "on-the-same-rank"])
def test_a_loss_spike_does_not_let_a_nan_gradient_through(tmp_path, spike):
    flags = ["--check-for-spiky-loss", "--train-iters", 3, "--save", "saved", "--save-interval", 3]
    stock = plant(tmp_path / "stock", "bucket 1 3 always", *flags, *STOCK, spike=spike)
    assert stock.codes == [0, 0] and not all(stock.finite)
    patched = plant(tmp_path / "patched", "bucket 1 3 always", *flags, spike=spike)
    assert (patched.codes, patched.finite) == ([17, 17], [True, True])
    assert all("not finite on rank 1" in output for output in patched.outputs)
    assert list(stock.folder.glob("saved/iter*")) and not list(patched.folder.glob("saved/iter*"))


@pytest.mark.parametrize("what", ["loss 1 1 once", "bucket 1 3 once"])
def test_with_reruns_disabled_every_rank_stops(tmp_path, what):
    job = plant(tmp_path, what, "--rerun-mode", "disabled")
    assert (job.codes, job.finite) == ([1, 1], [True, True])
    assert re.search(r"RuntimeError: Rank 1, .* Unexpected result nan", job.outputs[1])
    assert "a check failed on rank 1" in job.outputs[0]
