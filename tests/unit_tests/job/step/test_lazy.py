import math
import pickle

import pytest
import torch

from megatron.hotpath.job.patches.waits import host_order
from megatron.hotpath.job.step import lazy
from megatron.hotpath.job.step.device import training_device


def on_device(value):
    return torch.tensor([value], device=training_device())


def test_one_read_fetches_all_as_they_were_when_made(monkeypatch):
    reads = []
    tolist = torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: reads.append(self) or tolist(self))
    source = on_device(1.5)
    first, second = lazy.LazyScalar(source), lazy.LazyScalar(on_device(7))
    source.zero_()
    assert not first > math.inf and not reads
    assert lazy.read(on_device(9.0)) == [9.0]
    assert (float(first), float(second), len(reads)) == (1.5, 7.0, 1)


def test_it_stands_for_a_float():
    number = lazy.LazyScalar(on_device(2.25))
    assert f"{number:.3f} {number} {number!r}" == "2.250 2.25 2.25"
    assert (1 / number, number**2, math.sqrt(number), round(number, 1)) == (
        1 / 2.25,
        5.0625,
        1.5,
        2.2,
    )
    assert 2 < number <= 2.25 and number and not number.is_integer()
    assert type(pickle.loads(pickle.dumps(number))) is float


def test_what_follows_from_a_lazy_number_is_worked_out_on_the_host_after_the_read():
    root = lazy.LazyScalar(on_device(2.0)).then(lambda value: value**0.5)
    count, (low, high) = lazy.LazyScalar(on_device(7), int), lazy.each_of(on_device([1.0, 3.0])[0])
    assert [each.value for each in (root, count, low, high)] == [None] * 4
    assert (root.get(), f"{count}", low.value, high.value) == (2.0**0.5, "7", 1.0, 3.0)


def test_numbers_that_nobody_keeps_are_not_queued_for_ever():
    before = len(lazy._unread)
    for _ in range(100):
        lazy.LazyScalar(on_device(1.0))
    assert len(lazy._unread) == before


@pytest.mark.parametrize("length", [1, 2, 7, 8, 13, 28, 197, 399])
def test_the_hosts_order_is_found_and_holds_for_other_values(length):
    state = torch.get_rng_state()
    order = host_order.order_for(length)
    assert torch.equal(torch.get_rng_state(), state)
    trials = (2 * torch.randn(length, 2000, generator=torch.Generator().manual_seed(1))).exp()
    expected = [torch.norm(trial.contiguous()).item() for trial in trials.unbind(1)]
    assert host_order.norm(trials, order).tolist() == expected
