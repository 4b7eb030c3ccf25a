import copy
import threading
import time
from types import SimpleNamespace

import pytest

from megatron.hotpath.job.monitors.timers import region as regions
from megatron.hotpath.job.monitors.timers import registry, table
from megatron.hotpath.job.monitors.timers import timer as timer_module
from megatron.hotpath.job.monitors.timers.region import region
from megatron.hotpath.job.monitors.timers.timer import Timer, reading_as
from megatron.hotpath.job.step import ranges
from megatron.hotpath.job.step.clock import DeviceClock


@pytest.fixture(autouse=True)
def host(monkeypatch):
    """A host clock that moves only when told to, and no GPU."""
    clock = SimpleNamespace(now=0.0)
    for module in (timer_module, regions):
        monkeypatch.setattr(module, "perf_counter", lambda: clock.now)
        monkeypatch.setattr(module, "on_gpu", lambda: False)
    monkeypatch.setattr(regions, "timers", {})
    return clock


@pytest.fixture
def gpu(monkeypatch, host):
    """A simulated device, which has got as far as `reached` with the work `queued`."""
    gpu = SimpleNamespace(queued=0.0, reached=-1.0, capturing=False, waits=0, events=0)

    class Event:
        def __init__(self, enable_timing):
            gpu.events += 1

        def record(self, stream):
            self.at = gpu.queued

        def query(self):
            return self.at <= gpu.reached

        def synchronize(self):
            gpu.waits, gpu.reached = gpu.waits + 1, self.at

        def elapsed_time(self, end):
            assert self.query() and end.query()
            return (end.at - self.at) * 1000

        def __reduce__(self):
            raise TypeError("as torch's")

    cuda = SimpleNamespace(Event=Event, is_current_stream_capturing=lambda: gpu.capturing)
    monkeypatch.setattr(timer_module, "_clocks", {0: DeviceClock(cuda)})
    monkeypatch.setattr("torch.cuda.current_device", lambda: 0)
    for module in (timer_module, regions):
        monkeypatch.setattr(module, "on_gpu", lambda: True)
    return gpu


def span(timer, host, seconds, gpu=None, on_device=0):
    timer.start()
    host.now += seconds
    if gpu:
        gpu.queued += on_device
    timer.stop()


def test_each_reader_has_its_own_reset(host):
    timer = Timer("t")
    span(timer, host, 1)
    assert timer.elapsed() == 1 and timer.elapsed() == 0
    with reading_as(method="write"):
        assert timer.elapsed() == 1
    span(timer, host, 2)
    with reading_as(training_log=True):
        assert timer.elapsed() == 3
    assert timer.elapsed() == 2 and timer.active_time() == 3


def test_a_reader_that_never_resets_follows_the_one_beside_it(host):
    timer = Timer("t")
    for seconds in (1, 2):  # as training_log does: TensorBoard first, then the log
        span(timer, host, seconds)
        timer.elapsed()
        with reading_as(training_log=True, method="write"):
            assert timer.elapsed(reset=False) == seconds
        with reading_as(training_log=True, method="log"):
            assert timer.elapsed() == seconds


def test_a_running_timer_can_be_read(host):
    timer = Timer("t", strict=True)
    timer.start()
    host.now += 1
    assert timer.elapsed() == 1
    host.now += 2
    timer.stop()
    assert timer.elapsed() == 2 and timer.totals()[:2] == (1, 3)


def test_set_elapsed_replaces_the_figure(host):
    timer = Timer("t")
    span(timer, host, 1)
    timer.set_elapsed(5)
    assert timer.elapsed() == 5 and timer.active_time() == 1


def test_unpaired_calls_stop_only_the_timers_that_stock_megatron_would_stop(capsys):
    with pytest.raises(AssertionError, match="without a start"):
        Timer("t", strict=True).stop()
    timer = Timer("t")
    timer.stop(), timer.start(), timer.start(), timer.stop()
    assert timer.calls == 1 and capsys.readouterr().err.count("timer 't'") == 1


def test_only_a_read_waits_for_the_device(host, gpu):
    timer = Timer("t")
    span(timer, host, 1, gpu, on_device=100)
    timer.reset()
    for _ in range(50):
        span(timer, host, 1, gpu, on_device=3)
    span(timer, host, 5, gpu, on_device=0)
    timer.active_time(), copy.deepcopy(timer)
    assert gpu.waits == 0
    assert timer.elapsed() == 150
    assert timer.totals() == (52, 250, 56, 250)


def test_a_host_that_waits_for_room_in_the_launch_queue_does_not_lengthen_a_span(host, gpu):
    timer = Timer("t")
    span(timer, host, 4000, gpu, on_device=50)
    gpu.capturing = True  # so this one has no device time
    span(timer, host, 7)
    gpu.capturing = False
    assert timer.elapsed() == 57 and timer.totals() == (2, 57, 4007, 50)


def test_a_timer_that_nobody_reads_reuses_its_events(host, gpu):
    timer = Timer("t")
    for _ in range(1000):
        gpu.reached = gpu.queued
        span(timer, host, 1, gpu, on_device=1)
    assert gpu.events <= 64 and gpu.waits == 0


def test_no_event_under_capture_or_on_a_background_thread(host, gpu):
    timer = Timer("t")
    thread = threading.Thread(target=span, args=(timer, host, 1))
    thread.start(), thread.join()
    gpu.capturing = True
    span(timer, host, 1)
    assert timer.elapsed() == 2 and gpu.events == 0


def test_a_recursive_region_is_timed_once_and_closes_on_an_error(host, monkeypatch):
    log = []
    nvtx = SimpleNamespace(range_push=log.append, range_pop=lambda: log.append("pop"))
    monkeypatch.setattr(ranges, "calls", nvtx)

    @region("r")
    def fail(depth):
        host.now += 1
        return fail(depth - 1) if depth else 1 / 0

    with pytest.raises(ZeroDivisionError):
        fail(2)
    assert regions.timers["r"].totals()[:2] == (1, 3)
    assert log == ["r"] * 3 + ["pop"] * 3 and fail.__name__ == "fail"


def test_one_region_on_two_threads_counts_both(host):
    shared = region("r")
    with shared:
        thread = threading.Thread(target=shared(lambda: time.sleep(0)))
        thread.start(), thread.join()
    assert regions.timers["r"].calls == 2


def test_a_misused_region_says_how_to_use_it():
    with pytest.raises(TypeError, match="needs a name"):
        region(print)
    with pytest.raises(TypeError, match="generator"):
        region("r")(lambda: (yield))


def test_a_level_prints_once_the_flag_reaches_it_unless_someone_reads_it():
    state = {"_timers": {}, "_log_levels": {}, "_dummy_timer": "dummy"}
    timers = SimpleNamespace(**state, _log_level=1, _max_log_level=2)
    registry.lookup(timers, "muted", None)  # a look before the first start decides nothing
    assert registry.lookup(timers, "muted", 2) == registry.lookup(timers, "muted", None) == "dummy"
    registry.lookup(timers, "unread", 1)
    registry.lookup(timers, "read", 1).elapsed()
    registry.lookup(timers, "own", None).elapsed()
    assert [timer.name for timer in registry.to_print(timers, False)] == ["unread", "own"]


def test_the_table_shows_both_times_and_keeps_a_name_as_text(host, gpu):
    timer, rows = Timer("a\x1b[2J\nb"), table.TimerTable()
    span(timer, host, 0.002, gpu, on_device=0.01)
    rows.steps = 2
    _, line = table.lines(rows.collect([timer], wanted=True), 1, 2, "max", 1)
    assert line.startswith(r"  a\x1b[2J\nb ...")
    assert line.endswith(": 5.00 | host 1.00 | device 5.00 | calls 1")
    assert rows.collect([timer], wanted=True) == []


def test_only_a_timer_of_level_0_keeps_its_barrier_and_not_in_the_log(monkeypatch):
    from megatron.core.timers import Timers

    met = []
    monkeypatch.setattr("torch.distributed.barrier", lambda group: met.append(level))
    for level in (None, 0, 1, 2):
        found = registry.lookup(Timers(2, "max"), "t", level)
        found.start(barrier=True)
        with reading_as(training_log=True):
            found.elapsed(barrier=True)
        found.stop(barrier=True)
    assert met == [0, 0]
