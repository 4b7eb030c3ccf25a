"""Hooks: any number of them on one function, behind one wrapper."""

import contextlib
import inspect
import sys
import traceback
from types import ModuleType

import pytest

from megatron.hotpath.engine import Engine, Patch, Swap


@pytest.fixture
def toy(monkeypatch):
    module = ModuleType("toy")
    exec("def divide(a, b=2):\n    'Halves.'\n    return a // b", vars(module))
    monkeypatch.setitem(sys.modules, "toy", module)
    return module


@pytest.fixture
def start(toy):
    with contextlib.ExitStack() as undo:

        def start(*swaps):
            engine = Engine([Patch(str(i), "", (swap,)) for i, swap in enumerate(swaps)], {})
            engine.install()
            undo.callback(engine.uninstall)
            return engine

        yield start


def noting(name, seen, **options):
    @contextlib.contextmanager
    def hook(call):
        seen.append((name, call.arguments))
        yield
        seen.append((name, call.result))

    return Swap("toy:divide", hook=hook, **options)


def test_later_hooks_run_outside_earlier_ones_but_an_innermost_one(toy, start):
    seen = []
    engine = start(noting("a", seen), noting("b", seen), noting("c", seen, innermost=True))
    assert [status.called for status in engine.statuses()] == [False] * 3
    assert toy.divide(6, b=3) == 2
    assert seen == [(name, {"a": 6, "b": 3}) for name in "bac"] + [(name, 2) for name in "cab"]
    assert [status.called for status in engine.statuses()] == [True] * 3


def test_a_traceback_has_one_frame_for_all_hooks(toy, start):
    start(*(noting(index, []) for index in range(12)))
    with pytest.raises(ZeroDivisionError) as raised:
        toy.divide(1, 0)
    assert [frame.name for frame in traceback.extract_tb(raised.tb)][1:] == ["with_hooks", "divide"]


def test_a_hook_can_skip_the_function_and_the_others_see_its_result(toy, start):
    seen = []
    start(Swap("toy:divide", hook=lambda call: call.skip(None)), noting("a", seen))
    assert toy.divide(1, 0) is None and seen[-1] == ("a", None)


def test_a_wrapper_that_a_script_holds_runs_no_hook_after_uninstall(toy, start):
    stock, seen = toy.divide, []
    engine = start(noting("a", seen))
    held = toy.divide
    engine.uninstall()
    assert toy.divide is stock and held(4) == 2 and seen == []


def test_a_hook_whose_patch_an_outer_hook_takes_out_does_not_run(toy, start):
    seen = []
    leaving = noting("a", seen, stands_for=("absent",))
    engine = start(
        leaving, Swap("toy:divide", hook=lambda _: engine.step_aside_for(["toy:absent"]))
    )
    assert toy.divide(4) == 2 and seen == [] and engine.aside == {"0"}


@pytest.mark.parametrize(
    "swap",
    [
        Swap("toy:divide", hook=lambda call: None),
        Swap("toy:divide", lambda original: lambda *args: original(*args)),
    ],
    ids=["hook", "replace"],
)
def test_the_function_keeps_its_name_and_signature(toy, start, swap):
    stock = toy.divide
    start(swap)
    assert toy.divide is not stock and inspect.signature(toy.divide) == inspect.signature(stock)
    assert (toy.divide.__name__, toy.divide.__doc__) == ("divide", "Halves.")
