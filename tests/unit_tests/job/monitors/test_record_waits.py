"""The wrappers on torch's own classes, which no job on a CPU exercises as a GPU does."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from megatron.hotpath.engine import Engine, Patch
from megatron.hotpath.job.monitors.record import slots
from megatron.hotpath.job.monitors.record import waits as record_waits


@pytest.fixture
def waits(monkeypatch):
    """A recorder in a GPU's forward pass, reduced to a list of the waits that it heard of."""
    heard = []
    recorder = SimpleNamespace(
        slot=slots.FORWARD,
        thread=threading.get_ident(),
        sampling=False,
        frequent_waits=slots.timed_waits(in_compute=False),
        rare_waits=slots.timed_waits(in_compute=True),
        enter_wait=lambda rare: heard.append("enter"),
        exit_wait=lambda: heard.append("exit"),
    )
    monkeypatch.setattr(record_waits, "recorder", recorder)
    return heard


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    swaps = tuple(s for s in record_waits.SWAPS if s.module == "torch.distributed")
    stock = vars(dist.ProcessGroup)["allreduce"]
    engine = Engine([Patch("waits", "", swaps)], {})
    engine.install()
    yield dist
    engine.uninstall()
    assert vars(dist.ProcessGroup)["allreduce"] is stock
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()


def test_in_a_gpus_forward_only_the_batch_and_the_parameters_are_waited_for(group, waits):
    x = torch.ones(1)
    group.all_reduce(x)
    assert waits == []
    group.broadcast(x, 0)
    assert waits == ["enter", "exit"]

    def start(buckets):
        buckets.param_gather_handle = group.all_reduce(x, async_op=True)

    buckets = SimpleNamespace()
    record_waits._start_param_sync(start)(buckets)
    buckets.param_gather_handle.wait()
    assert waits == ["enter", "exit"] * 2


def test_dispatching_tokens_to_experts_is_a_wait(group, waits):
    record_waits.recorder.frequent_waits = slots.timed_waits(in_compute=True)
    group.all_to_all_single(torch.ones(1), torch.ones(1), async_op=True)
    assert waits == ["enter", "exit"]


def test_another_threads_collectives_are_not_the_steps(group, waits):
    with ThreadPoolExecutor() as pool:
        pool.submit(group.broadcast, torch.ones(1), 0).result()
    assert waits == []


def test_a_process_group_written_in_python_still_reaches_its_base_class(group):
    class Mine(group.ProcessGroup):
        pass

    with pytest.raises(RuntimeError, match=r"(?i)backend") as raised:
        Mine(0, 1).allreduce([torch.ones(1)])
    assert len(raised.traceback) < 10
