"""The process pool and the staged files, with workers that die and signals at awkward moments."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection

import psutil
import pytest

from megatron.hotpath.base import staging, workers
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.workers import WorkerDied, call_in_child, map_in_order

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

FORK = multiprocessing.get_context("fork")
HANG_SECONDS = 60


def exit_code_of(job):
    """Run `job` in a process of its own. Return None if it, or a process that it forked, hangs."""
    all_gone, held_by_all = FORK.Pipe(duplex=False)
    process = FORK.Process(target=lambda: (os.setpgrp(), job()))
    process.start()
    held_by_all.close()
    ended = all_gone.poll(HANG_SECONDS)
    if not ended:
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
    return process.exitcode if ended else None


def test_results_keep_their_order_while_other_workers_pass_a_slow_one():
    last_done, read = FORK.Event(), []

    def work(number):
        if number == 0:
            assert last_done.wait(HANG_SECONDS)
        if number == 7:
            last_done.set()
        return bytes([number]) * 1_000_000  # more than a connection holds

    results = map_in_order(work, (read.append(n) or n for n in range(40)), 2)
    assert next(results)[0] == 0
    assert read == list(range(8))
    assert [result[0] for result in results] == list(range(1, 40))


def test_large_items_and_large_results_do_not_block_each_other():
    items = [bytes([number]) * 2_000_000 for number in range(6)]
    assert list(map_in_order(lambda item: item, items, 2)) == items


def test_an_exception_arrives_in_its_turn_with_the_workers_stack():
    def refuse_two(number):
        if number == 2:
            raise UsageError("not two")
        return number

    results = map_in_order(refuse_two, range(9), 3)
    assert [next(results), next(results)] == [0, 1]
    with pytest.raises(UsageError, match="not two") as raised:
        next(results)
    assert "refuse_two" in str(raised.value.__cause__)


def test_what_cannot_be_pickled_is_an_error_and_not_a_death():
    def raise_a_lock():
        raise ValueError(threading.Lock())

    with pytest.raises(TypeError, match="pickle"):
        call_in_child(threading.Lock)
    with pytest.raises(RuntimeError, match="ValueError"):
        call_in_child(raise_a_lock)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_worker_that_dies_half_way_through_its_result_is_noticed(number):
    def send_half(connection, data):
        if len(data) > 1000:
            os.write(connection.fileno(), data[:1000])
            os.kill(os.getpid(), number)
        os.write(connection.fileno(), data)

    def work(_):
        Connection._send = send_half
        return bytes(100_000)

    def job():
        with pytest.raises(WorkerDied):
            list(map_in_order(work, [0], 2))

    assert exit_code_of(job) == 0


def test_a_worker_that_dies_while_idle_is_noticed():
    def items():
        yield 0
        (worker,) = psutil.Process().children()
        worker.kill()
        yield bytes(2_000_000)

    def job():
        with pytest.raises(WorkerDied, match="memory"):
            list(map_in_order(lambda item: item, items(), 1))

    assert exit_code_of(job) == 0


def test_a_workers_own_children_do_not_hide_its_death():
    noticed = FORK.Event()

    def work():
        if os.fork() == 0:
            noticed.wait()
        os._exit(7)

    def job():
        with pytest.raises(WorkerDied, match="exit code 7"):
            call_in_child(work)
        noticed.set()

    assert exit_code_of(job) == 0


def test_closing_the_results_ends_busy_workers():
    def job():
        results = map_in_order(lambda number: number and signal.pause(), range(3), 2)
        assert next(results) == 0
        results.close()
        assert not psutil.Process().children()

    assert exit_code_of(job) == 0


def test_a_busy_worker_ends_with_a_parent_that_is_killed():
    def work():
        os.kill(os.getppid(), signal.SIGKILL)
        signal.pause()

    assert exit_code_of(lambda: call_in_child(work)) == -signal.SIGKILL


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_at_any_line_leaves_the_old_files_or_the_new_and_no_process(tmp_path, number):
    targets = [tmp_path / "data", tmp_path / "index"]

    def job(signal_at):
        parent, seen = os.getpid(), set()

        def trace(frame, event, _):
            if os.getpid() != parent:
                return None
            if event == "line" and frame.f_code.co_filename in (staging.__file__, workers.__file__):
                seen.add((frame.f_code, frame.f_lineno))
                if len(seen) == signal_at:
                    sys.settrace(None)
                    os.killpg(parent, number)
            return trace

        signal.signal(signal.SIGINT, lambda *_: sys.exit(128 + signal.SIGINT))
        sys.settrace(trace)
        with staging.staged(targets) as stage:
            for name in map_in_order(lambda target: target.name, targets, 2):
                (stage / name).write_text("new")

    for signal_at in itertools.count(1):
        for target in targets:
            target.write_text("old")
        code = exit_code_of(lambda signal_at=signal_at: job(signal_at))
        assert sorted(tmp_path.iterdir()) == targets
        assert len({target.read_text() for target in targets}) == 1
        if code == 0:
            break
        assert code in (128 + number, -number)
    assert signal_at > 60 and targets[0].read_text() == "new"
