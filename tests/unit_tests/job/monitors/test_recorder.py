"""The recorder, driven through `phases` on a clock that the tests move."""

import gc
import os
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.formats.record import COUNTS, Start
from megatron.hotpath.job.monitors.record import recorder as recorder_module
from megatron.hotpath.job.monitors.record import writer
from megatron.hotpath.job.step.clock import DeviceClock
from tests.recorded_steps import FILE, lines, ms, recording, step, within


class Machine:
    """A host, and a GPU that runs what is queued in order. Times are in milliseconds."""

    def __init__(self):
        self.host = self.gpu_free_at = 1
        self.capturing = False
        self.events = 0

    def launch(self, ms):
        self.gpu_free_at = max(self.gpu_free_at, self.host) + ms

    def synchronize(self):
        self.host = max(self.host, self.gpu_free_at)

    def clock(self):
        machine = self

        class Event:
            def __init__(self, enable_timing):
                machine.events += 1

            def record(self, stream):
                self.at = max(machine.host, machine.gpu_free_at)

            def query(self):
                return self.at <= machine.host

            def elapsed_time(self, end):
                assert end.query()
                return end.at - self.at

        return DeviceClock(
            SimpleNamespace(
                Event=Event,
                current_stream=lambda: None,
                is_current_stream_capturing=lambda: machine.capturing,
            )
        )


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(recorder_module, "perf_counter", lambda: machine.host / 1000)
    return machine


def count(line, name):
    return line["counts"][COUNTS.index(name)]


def pause_for_gc(recorder, machine, length):
    recorder._on_gc("start", {})
    machine.host += length
    recorder._on_gc("stop", {})


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_every_moment_goes_to_one_phase(tmp_path, machine):
    with recording(tmp_path, stages=2) as recorder, step(machine):
        machine.host += 2
        recorder.enter_wait()
        machine.host += 3
        recorder.exit_wait()
        with within(Phase.FORWARD):
            machine.host += 10
            pause_for_gc(recorder, machine, 7)
            with within(Phase.DATA):
                machine.host += 4
        with within(Phase.GATE):
            machine.host += 5
        with within(Phase.EVALUATION), within(Phase.FORWARD):
            machine.host += 20
    (line,) = lines(tmp_path)
    assert ms(line["host_wait_us"]) == {"pipeline": 3, "gate": 5}
    own = {"other": 2, "forward": 10, "gc": 7, "data": 4, "evaluation": 20, "optimizer": 1}
    assert ms(line["host_us"]) == own | ms(line["host_wait_us"])
    assert count(line, "microbatches") == 1


def test_a_skipped_step_and_one_that_raised_are_not_recorded(tmp_path, machine):
    with recording(tmp_path):
        with step(machine):
            pass
        with within(Phase.ITERATION):
            machine.host += 1
        with pytest.raises(KeyError), within(Phase.ITERATION), within(Phase.OPTIMIZER):
            machine.host += 1
            raise KeyError
    assert [line["step"] for line in lines(tmp_path)] == [1]


@pytest.mark.parametrize(("pause", "exposed"), [(30, {}), (130, {"gc": 30})])
def test_on_a_gpu_only_what_the_queue_did_not_hide_counts(tmp_path, machine, pause, exposed):
    with recording(tmp_path, machine.clock()) as recorder:
        for _ in range(20):
            with step(machine):
                with within(Phase.FORWARD):
                    machine.launch(100)
                with within(Phase.BACKWARD):
                    pause_for_gc(recorder, machine, pause)
                    machine.launch(200)
                with within(Phase.GRAD_SYNC):
                    machine.launch(40)
                with within(Phase.GATE):
                    machine.synchronize()
    line = lines(tmp_path)[-1]
    work = {"forward": 100, "backward": 200, "optimizer": 1}
    assert ms(line["device_us"]) == work | exposed | {"grad_sync": 40}
    assert ms(line["device_wait_us"]) == {"grad_sync": 40}
    assert ms(line["host_us"])["gc"] == pause
    assert machine.events <= 24  # two steps' worth


def test_a_step_with_a_graph_capture_keeps_its_host_times(tmp_path, machine):
    with recording(tmp_path, machine.clock()):
        for capturing in (False, True, False):
            with step(machine):
                machine.capturing = capturing
                with within(Phase.FORWARD):
                    machine.host += 5
                machine.capturing = False
    assert ["device_us" in line for line in lines(tmp_path)] == [True, False, True]


def test_a_gpu_that_falls_far_behind_is_not_waited_for(tmp_path, machine):
    with recording(tmp_path, machine.clock()):
        machine.launch(10**6)
        for _ in range(200):
            with step(machine):
                pass
        assert machine.events < 100
        machine.synchronize()
    assert len(lines(tmp_path)) == 200


def test_reads_retries_and_collections_are_counted_in_their_step(tmp_path):
    blob, retries = tmp_path / "blob", [5]
    blob.write_bytes(bytes(10**7))
    with recording(tmp_path, None, lambda: {"allocator_retries": retries[0]}):
        until((tmp_path / FILE).exists)
        for number in (1, 2, 3):
            with step():
                if number == 2:
                    blob.read_bytes()
                    retries[0] += 2
                    gc.collect(0)
                elif number == 3:  # another thread's reads are not the step's
                    other = threading.Thread(target=blob.read_bytes)
                    other.start()
                    other.join()
            until(lambda n=number: (tmp_path / FILE).read_bytes().count(b"\n") > n)
    assert [count(line, "read_bytes") >= 10**7 for line in lines(tmp_path)] == [False, True, False]
    assert [count(line, "allocator_retries") for line in lines(tmp_path)] == [0, 2, 0]
    assert count(lines(tmp_path)[1], "gc_pauses") >= 1


def test_a_hung_file_system_costs_steps_and_one_warning(tmp_path, monkeypatch, capsys):
    answers, threads, write = threading.Event(), set(), os.write

    def hang(fd, data):
        threads.add(threading.current_thread())
        answers.wait(60)
        return write(fd, data)

    monkeypatch.setattr(os, "write", hang)
    with recording(tmp_path):
        for _ in range(writer.MAX_QUEUED_STEPS + 50):
            with step():
                pass
        answers.set()
    assert len(lines(tmp_path)) == writer.MAX_QUEUED_STEPS
    assert capsys.readouterr().err.count("\n") == 1
    assert [thread.name for thread in threads] == ["hotpath-record"]


def test_writing_resumes_on_a_new_line_when_space_comes_free(tmp_path, monkeypatch, capsys):
    file = writer._RecordFile(tmp_path / FILE, Start(time=0, first_step=1, rank=0, world_size=1))
    file.append(b"one\n")

    def fills_up(fd, data, write=os.write):
        write(fd, data[:2])
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(os, "write", fills_up)
        file.append(b"two\n")
    file.append(b"three\n")
    file.close()
    assert (tmp_path / FILE).read_text().splitlines()[1:] == ["one", "tw", "three"]
    assert capsys.readouterr().err.count("No space left") == 1


def test_a_killed_job_leaves_its_steps(tmp_path):
    code = f"""
from pathlib import Path
from tests.unit_tests.job.monitors.test_recorder import recording, step, time
with recording(Path({str(tmp_path)!r})):
    for _ in range(3):
        with step():
            pass
    time.sleep(120)
"""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", code], env=env) as job:
        try:
            until(
                lambda: (tmp_path / FILE).exists() and (tmp_path / FILE).read_text().count("\n") > 3
            )
        finally:
            job.kill()
    assert [line["step"] for line in lines(tmp_path)] == [1, 2, 3]
