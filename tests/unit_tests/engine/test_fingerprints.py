"""A patch steps aside where the code that it stands in for is not a release's."""

import ast
import functools
import importlib
import linecache
import os
import sys
from pathlib import Path

import pytest

from megatron.hotpath.engine import ITSELF, Engine, Patch, State, Swap, fingerprints
from tests import jobs, venvs

RELEASED = '''
import contextlib

def shift(x, by=1):
    return x + by

@contextlib.contextmanager
def scope():
    yield """two
  lines"""

class Layer:
    @staticmethod
    def forward(x):
        return f"{shift(x):>{x}}!"
'''
REFORMATTED = '''
import contextlib

def shift(
    x: int, by: int = (1),
) -> int:
    """Now with a docstring."""
# and a comment
    return (x
        + by)

@contextlib.contextmanager
def scope():
        yield "two\\n  lines"

class Layer:
  @staticmethod
  def forward(x): return f'{shift(x):>{x}}' "!"
'''
NAMES = ("shift", "scope", "Layer")
STANDS_FOR = (ITSELF, *NAMES[:2])


def of(source):
    return {n.name: fingerprints.of_tree(n) for n in ast.parse(source).body if hasattr(n, "name")}


@pytest.fixture
def start(tmp_path, monkeypatch):
    forward = fingerprints.of_tree(ast.parse(RELEASED).body[-1].body[0])
    known = of(RELEASED) | {"Layer.forward": forward}
    table = {f"toy:{name}": {fingerprint: "1.0"} for name, fingerprint in known.items()}
    monkeypatch.setattr(fingerprints, "_released", lambda: table)
    monkeypatch.setattr(fingerprints, "OURS", __name__)
    monkeypatch.syspath_prepend(tmp_path)
    engines = []

    def replace(original, module):
        return lambda x: "ours" if original else None

    def start(source, stands_for=STANDS_FOR, forced=(), **options):
        (tmp_path / "toy.py").write_text(source)
        swap = Swap("toy:Layer.forward", replace, stands_for=stands_for)
        engines.append(Engine([Patch("fast", "", (swap,), **options)], {}, forced))
        engines[-1].install()
        return engines[-1], importlib.import_module("toy")

    yield start
    for engine in engines:
        engine.uninstall()
    sys.modules.pop("toy", None)
    linecache.clearcache()


@pytest.mark.parametrize("source", [RELEASED, REFORMATTED], ids=["released", "reformatted"])
def test_comments_and_layout_do_not_count(start, source):
    engine, toy = start(source, stands_for=(ITSELF, *NAMES))
    engine.compare()
    assert toy.Layer.forward(1) == "ours" and not engine.aside


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("x + by", "x - by", "shift"),
        ("by=1", "by=1.0", "shift"),
        ("def shift", "@contextlib.contextmanager\ndef shift", "shift"),
        ("  lines", " lines", "scope"),
        (">{x}", "<{x}", "Layer.forward"),
    ],
)
def test_an_edit_counts_in_a_callee_too(start, old, new, named):
    engine, toy = start(RELEASED.replace(old, new))
    (status,) = engine.statuses()
    assert status.state is State.SKIPPED and f"toy:{named} is not" in status.detail
    assert toy.Layer.forward.__code__.co_filename == toy.__file__


def test_a_new_method_is_an_edit_of_its_class(start):
    engine, _ = start(RELEASED + "    def more(self): pass\n", stands_for=("Layer",))
    assert engine.aside == {"fast"}


def test_a_forced_patch_stays_and_says_so(start):
    engine, toy = start(RELEASED.replace("x + by", "x - by"), forced={"fast"})
    assert (
        toy.Layer.forward(1) == "ours" and "forced, though toy:shift" in engine.statuses()[0].detail
    )


def with_wraps(function):
    return functools.wraps(function)(eval("lambda x: inner(x) + 1", {"inner": function}))


@pytest.mark.parametrize("wrap", [with_wraps, functools.cache, functools.partial])
@pytest.mark.parametrize("compare", [Engine.compare, Engine.compare_on_this_rank])
def test_a_callee_that_is_reassigned_later_is_found(start, wrap, compare):
    engine, toy = start(RELEASED)
    engine.compare()
    assert not engine.compare_on_this_rank()
    toy.shift = wrap(toy.shift)
    compare(engine)
    assert toy.Layer.forward(1) == f"{toy.shift(1)}!" and engine.aside == {"fast"}


def test_a_patch_with_collectives_of_its_own_never_leaves_on_one_rank(start):
    engine, toy = start(RELEASED, fixed_once_training=True)
    engine.compare()
    toy.shift = with_wraps(toy.shift)
    assert not engine.compare_on_this_rank() and toy.Layer.forward(1) == "ours"


def test_a_scripts_wrapper_that_holds_our_function_gets_stocks(start):
    engine, toy = start(RELEASED)
    held = toy.Layer.forward
    toy.Layer.forward = lambda x: held(x=x) + "?"
    engine.compare()
    assert toy.Layer.forward(1) == "2!?"


def test_a_function_without_its_source_is_not_known(start):
    engine, toy = start(RELEASED)
    exec("def shift(x, by=1):\n    return x + by", vars(toy))
    engine.compare()
    assert engine.aside == {"fast"}


def test_fingerprints_are_the_same_on_every_python():
    """The pinned value holds this Python to it, and pyenv may offer others."""
    pinned = {"shift": "4ffd46d3a288d839", "scope": "c106bd628ce1fb5c", "Layer": "122fb7dc6fd58118"}
    assert of(RELEASED) == pinned
    program = (
        "import ast, sys; from megatron.hotpath.engine.fingerprints import of_tree; "
        "print(*map(of_tree, ast.parse(sys.argv[1]).body[1:]))"
    )
    versions = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"), "versions")
    for python in versions.glob("3.1[2-9]*/bin/python"):
        done = venvs.run(python, "-Bc", program, RELEASED, cwd=jobs.ROOT)
        assert done.stdout.split() == list(pinned.values())
