import contextlib
import os
import threading

import pytest
import torch

from megatron.hotpath.job.step import ranges

POP = None


@pytest.fixture
def nvtx(megatron_with, monkeypatch):
    """Yields `core.utils`, switched on, and the calls that reach NVTX: a name, or POP."""

    @contextlib.contextmanager
    def switched_on(disable=""):
        seen = []
        for calls in {torch.cuda.nvtx, ranges.calls}:
            monkeypatch.setattr(calls, "range_push", seen.append)
            monkeypatch.setattr(calls, "range_pop", lambda: seen.append(POP))
        with megatron_with(disable) as core:
            core.utils.configure_nvtx_profiling(True)
            try:
                yield core.utils, seen
            finally:
                core.utils.configure_nvtx_profiling(False)
                core.utils._nvtx_range_messages.clear()
        assert not ranges.thread.names

    return switched_on


def every_form(utils):
    for form in ({}, {"suffix": "mlp"}, {"suffix": 3}, {"msg": "a"}, {"msg": "a", "suffix": "b"}):
        utils.nvtx_range_push(**form)
        utils.nvtx_range_pop(**form)


def test_names_equal_upstreams_with_no_stat(nvtx, core_minor, monkeypatch):
    outcome = {}
    for disable in ("all", ""):
        with nvtx(disable) as (utils, seen), monkeypatch.context() as spying:
            stats, stat = [], os.stat
            spying.setattr(os, "stat", lambda *a, s=stats, f=stat, **k: s.append(a) or f(*a, **k))
            every_form(utils)
            outcome[disable] = (seen, len(stats))
    assert outcome[""] == (outcome["all"][0], 0)
    assert (outcome["all"][1] >= 6) == (core_minor < 21)
    assert f"{__name__}.every_form.mlp" in outcome[""][0]


def broken_in_three(utils, tensor):
    utils.nvtx_range_push()
    tensor = tensor + 1
    torch._dynamo.graph_break()
    utils.nvtx_range_push(suffix="mlp")
    tensor = tensor * 2
    torch._dynamo.graph_break()
    utils.nvtx_range_pop(suffix="mlp")
    utils.nvtx_range_pop()
    return tensor + 1


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_names_are_the_same_across_a_graph_break(nvtx):
    graphs = []
    with nvtx() as (utils, seen):
        del os.environ["TORCHDYNAMO_DISABLE"]  # which the CPU mode has set
        backend = lambda graph, inputs: graphs.append(graph) or graph.forward  # noqa: E731
        torch.compile(broken_in_three, backend=backend)(utils, torch.ones(2))
    assert len(graphs) == 3
    assert seen == [f"{__name__}.broken_in_three", f"{__name__}.broken_in_three.mlp", POP, POP]


def test_switching_inside_a_range(nvtx):
    with nvtx() as (utils, seen):
        utils.nvtx_range_push("opened on")
        utils.configure_nvtx_profiling(False)
        utils.nvtx_range_push("opened off")
        utils.configure_nvtx_profiling(True)
        utils.nvtx_range_pop("opened off")
        assert seen == ["opened on"]
        utils.configure_nvtx_profiling(False)
        utils.nvtx_range_pop("opened on")
    assert seen == ["opened on", POP]


def test_each_thread_has_its_own_stack(nvtx):
    with nvtx() as (utils, seen):
        opened, go_on = threading.Event(), threading.Event()

        def backward():
            utils.nvtx_range_push("backward")
            opened.set()
            go_on.wait(30)
            utils.nvtx_range_pop("backward")

        utils.nvtx_range_push("main")
        thread = threading.Thread(target=backward)
        thread.start()
        opened.wait(30)
        utils.nvtx_range_pop("main")
        assert seen == ["main", "backward", POP]
        go_on.set()
        thread.join()
    assert seen == ["main", "backward", POP, POP]


def layer():
    return "result"


@pytest.mark.parametrize("disable", ["all", ""])
def test_the_decorator_decides_at_call_time(nvtx, core_minor, disable):
    with nvtx(disable) as (utils, seen):
        utils.configure_nvtx_profiling(False)  # as it is at import
        decorated = utils.nvtx_decorator()(layer)
        assert decorated() == "result" and seen == []
        utils.configure_nvtx_profiling(True)
        assert decorated() == "result"
    if disable and core_minor < 18:
        assert decorated is layer  # upstream's bug: it can never fire
    else:
        assert seen == [f"{__name__}.layer", POP]


def test_the_decorator_takes_a_colour(nvtx, monkeypatch):
    with nvtx() as (utils, seen):
        monkeypatch.setattr("nvtx.push_range", lambda name, color: seen.append((name, color)))
        monkeypatch.setattr("nvtx.pop_range", lambda: seen.append("coloured pop"))
        assert utils.nvtx_decorator("name", color="blue")(layer)() == "result"
    assert seen == [("name", "blue"), "coloured pop"]


@pytest.mark.parametrize("disable", ["all", ""])
def test_the_functions_own_exception_comes_through(nvtx, core_minor, disable):
    buried = disable and core_minor >= 18
    with nvtx(disable) as (utils, seen):

        @utils.nvtx_decorator("outer")
        def fails():
            utils.nvtx_range_push("inner")
            raise MemoryError

        with pytest.raises(ValueError if buried else MemoryError):
            fails()
    if not disable:
        assert seen == ["outer", "inner", POP, POP]
