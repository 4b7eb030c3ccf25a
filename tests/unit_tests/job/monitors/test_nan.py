"""The parts of `nan-origin` that a real job does not reach cheaply."""

import math
import threading
import time

import pytest
import torch
from megatron.core.pipeline_parallel import schedules
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.training.datasets import data_samplers
from torch import nn

from megatron.hotpath.job.monitors.nan import batches, values
from megatron.hotpath.job.monitors.nan.model import Model
from megatron.hotpath.job.monitors.nan.tracer import Tracer


def cycle(loader):
    while True:
        yield from loader


def iterator_over(dataset, shuffled=False, workers=0):
    sizes = {"total_samples": 200, "consumed_samples": 16, "micro_batch_size": 2}
    sizes |= {"data_parallel_rank": 1, "data_parallel_size": 2}
    if shuffled:
        sampler = data_samplers.MegatronPretrainingRandomSampler(
            dataset, **sizes, data_sharding=True
        )
    else:
        sampler = data_samplers.MegatronPretrainingSampler(**sizes)
    loader = torch.utils.data.DataLoader(dataset, batch_sampler=sampler, num_workers=workers)
    return RerunDataIterator(cycle(loader) if shuffled else iter(loader))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("shuffled", [False, True])
def test_the_last_samples_are_found_and_read_again(shuffled, workers):
    iterator = iterator_over(range(200), shuffled, workers)
    taken = [next(iterator.iterable).tolist() for _ in range(7)]
    assert batches.indices(iterator, 3) == taken[-3:]
    assert [each.tolist() for each in batches.read_again(iterator, taken[-3:], 60)] == taken[-3:]
    assert batches.indices(iterator, 8) == batches.indices(RerunDataIterator(iter(taken)), 1) == []


def test_a_dataset_that_hangs_is_given_up():
    released = threading.Event()

    class Stuck(list):
        def __getitem__(self, index):
            return released.wait()

    assert batches.read_again(iterator_over(Stuck()), [[1, 2]], 0.1) == []
    released.set()


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensor):
        return self.function(tensor)


def first_column(tensor):
    return torch.arange(tensor.shape[-1]) == 0


def traced(monkeypatch, *middle, seconds=600):
    model = nn.Sequential(nn.Linear(3, 3), *middle, nn.Linear(3, 3))
    monkeypatch.setattr(schedules, "forward_step", lambda model: model(torch.ones(2, 3)).sum())
    tracer = Tracer(Model([model], 0, 1), time.monotonic() + seconds)
    tracer.attach()
    schedules.forward_step(model=model).backward()
    tracer.detach()
    assert not any("_call_impl" in vars(each) for each in model.modules())
    assert all(
        weight.grad is not None and not weight._backward_hooks for weight in model.parameters()
    )
    return tracer


def fill(value):
    return Apply(lambda x: x.masked_fill(first_column(x), value))


def log_of_a_masked_zero(x):
    """Its backward makes a NaN, which the inner mask then drops."""
    hidden = first_column(x)
    return x.exp().masked_fill(hidden, 0).log().masked_fill(hidden, 0)


BAD_SLOPE = Apply(lambda x: x + (x * 0).sqrt())
HARMLESS = {
    "masked scores": [fill(-math.inf), nn.Softmax(-1)],
    "a NaN that is dropped": [nn.Sequential(fill(math.nan), fill(0))],
    "a NaN that backward drops": [Apply(log_of_a_masked_zero)],
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_value_is_not_blamed(monkeypatch, name):
    harmless = HARMLESS[name]
    assert traced(monkeypatch, *harmless).birth is None
    birth = traced(monkeypatch, *harmless, fill(math.nan)).birth
    assert (birth.module, birth.backward) == (str(len(harmless) + 1), False)
    birth = traced(monkeypatch, BAD_SLOPE, *harmless).birth
    assert (birth.module, birth.backward) == ("1", True)


def test_a_minus_inf_that_becomes_a_nan_is_blamed(monkeypatch):
    birth = traced(monkeypatch, fill(-math.inf), Apply(lambda x: x * 0)).birth
    assert (birth.module, birth.value) == ("1", "Inf")


def test_a_compiled_region_runs_whole_and_counts_as_its_callers_code(monkeypatch):
    class Fused(nn.Sequential):
        @torch.compile(backend="eager", fullgraph=True)
        def forward(self, tensor):
            return self[0](tensor) * math.nan

    tracer = traced(monkeypatch, Fused(nn.Tanh()))
    assert (tracer.birth.module, tracer.gave_up) == ("1", "")


def test_the_pass_goes_on_after_the_time_limit_or_an_error_of_ours(monkeypatch):
    late = traced(monkeypatch, fill(math.nan), seconds=-1)
    monkeypatch.setattr(values, "extremes", lambda tensor: 1 / 0)
    broken = traced(monkeypatch, fill(math.nan))
    assert late.birth is broken.birth is None
    assert "time limit" in late.gave_up and "ZeroDivisionError" in broken.gave_up
