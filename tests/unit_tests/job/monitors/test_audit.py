import io
import os
import sys
import threading
import warnings

import pytest
import torch

from megatron.hotpath.job.monitors.audit import listing, workers
from megatron.hotpath.job.monitors.audit.sites import SiteCounter
from megatron.hotpath.job.monitors.audit.window import watching
from megatron.hotpath.job.step import threads
from megatron.hotpath.job.step.device import training_device


def seen(counter, cause):
    return [s.call for s, t in counter.sites.items() for _ in range(t.count) if s.cause == cause]


def audit_of(counter):
    return listing.RankAudit(counter.sites, workers.WorkerAudit(), counter.calls_on_our_threads)


def listed(counters):
    audits = {rank: audit_of(counter) for rank, counter in counters.items()}
    return list(listing.lines(audits, range(5, 7), {}, gpu=False))


@pytest.fixture
def sync_debug_mode(monkeypatch):
    modes = [0]
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    return modes


def test_calls_on_files_are_seen_and_others_are_not(tmp_path):
    read_end, write_end = os.pipe()
    with open(tmp_path / "log", "w") as file:
        write = file.write
        with watching(gpu=False) as counter:
            write("opened before")
            file.flush()
            os.path.exists(tmp_path / "missing")
            os.write(write_end, b"x"), os.read(read_end, 1)
            io.TextIOWrapper(io.BytesIO()).write("in memory")
    os.close(read_end), os.close(write_end)
    assert seen(counter, "file_io") == ["write", "flush", "stat"]
    tallies = list(counter.sites.values())
    assert [t.paths for t in tallies] == [[str(tmp_path / n)] for n in ("log", "log", "missing")]
    assert all(tally.seconds > 0 for tally in tallies)


def test_nothing_is_left_behind():
    def state():
        tools = [sys.monitoring.get_tool(tool) for tool in range(6)]
        modes = torch.overrides._get_current_function_mode_stack()
        return tools, modes, set(vars(torch.Tensor)), torch.tensor, torch.cuda.synchronize

    before = state()
    with pytest.raises(ZeroDivisionError), watching(gpu=False) as counter:
        1 / 0  # noqa: B018
    os.stat(".")
    assert state() == before and not counter.sites


def test_on_a_cpu_only_what_a_gpu_would_wait_for_counts():
    weight = torch.nn.Parameter(torch.ones(3))
    adam = torch.optim.Adam([weight])
    weight.register_hook(lambda gradient: gradient if gradient.any() else None)
    with watching(gpu=False) as counter:
        device = training_device()
        weight.sum().backward()
        adam.step()
        (torch.tensor([1.0], device="cpu") * torch.ones(1)).item()
        torch.ones(1).to(device, non_blocking=True).item()
        weight.detach().cpu().tolist()
        torch.tensor([1.0], device=device)
        weight[weight > 0]
        torch.zeros(3).copy_(weight.detach())
    assert seen(counter, "host_sync") == ["bool", "item", "cpu", "tensor", "getitem", "copy"]


def test_torchs_warning_of_a_wait_is_counted_timed_and_not_shown(sync_debug_mode, recwarn):
    with watching(gpu=True) as counter:
        for _ in range(2):
            # Like torch's operations, `warn` is compiled code that warns before it returns.
            warnings.warn("called a synchronizing CUDA operation (Triggered)", stacklevel=1)
        warnings.warn("another", stacklevel=1)
    assert seen(counter, "host_sync") == ["warn"] * 2
    assert all(tally.seconds > 0 for tally in counter.sites.values())
    assert [str(w.message) for w in recwarn] == ["another"] and sync_debug_mode == [0, "warn", 0]


def test_a_wait_for_a_generic_event_is_seen_however_it_is_called(sync_debug_mode):
    event = torch.Event("cpu")
    alias = event.synchronize
    with watching(gpu=True) as counter:
        event.synchronize()
        alias()
        torch.Event.synchronize(event)
        event.query()
    assert seen(counter, "host_sync") == ["Event.synchronize"] * 3


def test_a_compiled_function_is_not_compiled_again(sync_debug_mode):
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    def double(tensor):
        return tensor * 2

    ones = torch.ones(2)
    double(ones)
    frames = dict(torch._dynamo.utils.counters["frames"])
    with watching(gpu=True):
        result = double(ones)
    assert result.tolist() == [2, 2] and len(graphs) == 1
    assert torch._dynamo.utils.counters["frames"] == frames


def test_the_listing_sets_other_threads_apart_and_keeps_a_path_as_text():
    def look(path):
        os.path.exists(path)

    with watching(gpu=False) as counter:
        for index in range(10):
            look(f"\x1b[2J\n{index}")
        thread = threading.Thread(target=look, args=("elsewhere",), name="writer")
        thread.start(), thread.join()
    lines = listed({0: SiteCounter(), 3: counter})
    assert lines[0].startswith("audit of steps 5-6 on ranks 0, 3.")
    assert lines[1] == "file calls: 10" and lines[2].endswith("| rank 3")
    assert lines[3] == r"    path: \x1b[2J\n0, \x1b[2J\n1, \x1b[2J\n2 and others"
    others = lines.index("on other threads, not holding up the step: 1")
    assert "thread writer" in lines[others + 1]


def test_our_own_threads_get_one_line_and_no_stack():
    def look(path):
        for _ in range(3):
            os.path.exists(path)

    with watching(gpu=False) as counter:
        threads.start("record", look, "ours").join()
        thread = threading.Thread(target=look, args=("theirs",), name="tensorboard")
        thread.start(), thread.join()
    lines = listed({0: counter})
    assert "on other threads, not holding up the step: 3" in lines and "    path: theirs" in lines
    assert not any("hotpath-record" in line or "path: ours" in line for line in lines)
    assert lines[-2] == "Not listed: 3 calls on hotpath's own background threads."


def test_audits_have_one_digest_if_only_their_figures_and_paths_differ():
    def digest(function, times):
        with watching(gpu=False) as counter:
            for _ in range(times):
                function(f"file-{times}")
        return audit_of(counter).digest()

    cases = [(os.path.exists, 1), (os.path.exists, 2), (os.path.lexists, 1)]
    once, twice, another = [digest(*case) for case in cases]
    assert once == twice != another


def test_a_spawned_worker_is_audited_and_one_that_has_ended_is_not_taken_for_clean(tmp_path):
    def started(paths, context):
        options = {"collate_fn": os.path.exists, "multiprocessing_context": context}
        loader = torch.utils.data.DataLoader(paths, None, num_workers=1, **options)
        iterator = object.__new__(torch.utils.data.dataloader._MultiProcessingDataLoaderIter)
        workers.start_workers(type(iterator).__init__, iterator, loader)
        assert next(iterator) and loader.worker_init_fn is None
        return iterator

    long, short = started([str(tmp_path)] * 99, "spawn"), started([str(tmp_path)] * 2, "fork")
    with workers.watching() as audited:
        assert all(next(long) for _ in range(10)) and list(short) == [True]
    assert (audited.workers, audited.silent) == (2, 1)
    ((site, tally),) = audited.sites.items()
    assert (site.call, tally.paths) == ("stat", [str(tmp_path)]) and 8 <= tally.count <= 12
    lines = list(listing.lines({0: listing.RankAudit({}, audited)}, range(5, 7), {}, gpu=False))
    assert lines[1] == "file calls, without the loader's: none" and "Not audited" in lines[-2]
