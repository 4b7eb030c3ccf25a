import importlib
import sys

import pytest

from megatron.hotpath.engine import CannotApply, Engine, NotNeeded, Patch, State, Swap

SOURCES = {
    "toy_lib": """
def greet(name):
    return name
class Base:
    def inherited(self):
        return "base"
    @classmethod
    def named(cls):
        return cls.__name__

    @staticmethod
    def plain(text):
        return text

class Child(Base):
    pass
""",
    "toy_user": "from toy_lib import greet as hello",
    "toy_other": "def other():\n    return 'other'",
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    for name, source in SOURCES.items():
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    engines = []

    def start(*patches, disabled=None):
        engines.append(Engine(patches, disabled or {}))
        engines[-1].install()
        return engines[-1]

    yield start
    for engine in engines:
        engine.uninstall()
    for name in SOURCES:
        sys.modules.pop(name, None)


def adding(suffix, target="toy_lib:greet", **options):
    return Swap(target, lambda original: lambda *a: original(*a) + suffix, **options)


def patch(name, *swaps, **options):
    return Patch(name, "A reason.", swaps, **options)


def raising(error):
    def replace(original):
        raise error

    return Swap("toy_lib:greet", replace)


def hello():
    return importlib.import_module("toy_user").hello("x")


@pytest.mark.parametrize("imported_first", [False, True])
def test_aliases_get_the_patch_and_lose_it_again(start, imported_first):
    hooks = list(sys.meta_path)
    if imported_first:
        assert hello() == "x"
    engine = start(patch("a", adding("a")), patch("b", adding("b")))
    assert hello() == "xab"
    engine.uninstall()
    assert hello() == "x" and sys.modules["toy_user"].hello is sys.modules["toy_lib"].greet
    assert sys.meta_path == hooks


def shout(name):
    return name.upper()


def test_undo_leaves_the_patchs_own_module_alone(start):
    engine = start(patch("a", Swap("toy_lib:greet", lambda original: shout)))
    assert hello() == "X"
    engine.uninstall()
    assert (hello(), shout("x")) == ("x", "X")


def test_an_inherited_method_is_inherited_again(start):
    engine = start(patch("a", adding("!", "toy_lib:Child.inherited")))
    lib = importlib.import_module("toy_lib")
    assert (lib.Child().inherited(), lib.Base().inherited()) == ("base!", "base")
    engine.uninstall()
    assert "inherited" not in vars(lib.Child)


def test_a_patch_that_fails_in_a_later_module_is_taken_out_whole_with_its_dependants(start):
    engine = start(
        patch("a", adding("a"), adding("a", "toy_other:missing")),
        patch("b", adding("b")),
        patch("c", adding("c"), requires=("a",)),
    )
    assert hello() == "xabc"
    importlib.import_module("toy_other")
    assert hello() == "xb"
    assert [(s.state, s.detail) for s in engine.statuses()] == [
        (State.SKIPPED, "toy_other has no missing"),
        (State.APPLIED, ""),
        (State.SKIPPED, "needs a, which is skipped"),
    ]


@pytest.mark.parametrize(
    ("swap", "state", "detail"),
    [
        (adding("a", needs=("Base.absent",)), State.SKIPPED, "has no Base.absent"),
        (adding("a", parameters=("name", "colour")), State.SKIPPED, "takes no colour"),
        (adding("a", "toy_lib:absent", optional=True), State.NOT_NEEDED, "has no absent"),
        (adding("a", "toy_moved:other"), State.SKIPPED, "toy_moved is not available"),
        (adding("a", "toy_moved:other", optional=True), State.NOT_NEEDED, "not available"),
        (raising(NotNeeded("fixed upstream")), State.NOT_NEEDED, "fixed upstream"),
        (raising(CannotApply("too odd")), State.SKIPPED, "too odd"),
        (raising(ImportError("a bug")), State.SKIPPED, "a bug"),
    ],
)
def test_what_is_not_applied_says_why(start, swap, state, detail):
    engine = start(patch("a", swap))
    assert hello() == "x"
    (status,) = engine.statuses()
    assert status.state is state and detail in status.detail


def test_disabling_a_patch_skips_what_builds_on_it(start):
    patches = patch("a", adding("a")), patch("b", adding("b"), requires=("a",))
    engine = start(*patches, disabled={"a": ""})
    assert hello() == "x"
    assert [s.state for s in engine.statuses()] == [State.DISABLED, State.SKIPPED]


def test_calls_are_told_apart_though_the_wrappers_share_their_code(start):
    engine = start(patch("a", adding("a")), patch("b", adding("b", "toy_other:other")))
    importlib.import_module("toy_other")
    importlib.import_module("toy_user")
    assert [s.called for s in engine.statuses()] == [False, False]
    hello()
    assert [s.called for s in engine.statuses()] == [True, False]


def test_a_patch_can_wait_for_another_module(start):
    start(patch("a", adding("a"), after="toy_other"))
    assert hello() == "x"
    importlib.import_module("toy_other")
    assert hello() == "xa"


@pytest.mark.parametrize("owner", ["Base", "Child"])
def test_class_and_static_methods_stay_what_they_are(start, owner):
    lib = importlib.import_module("toy_lib")
    before = dict(vars(getattr(lib, owner)))
    swaps = (adding("!", f"toy_lib:{owner}.{name}") for name in ("named", "plain"))
    engine = start(patch("a", *swaps))

    class Grandchild(lib.Child):
        pass

    assert Grandchild.named() == Grandchild().named() == "Grandchild!"
    assert Grandchild.plain("x") == Grandchild().plain("x") == "x!"
    engine.uninstall()
    assert dict(vars(getattr(lib, owner))) == before


def test_a_patch_with_a_target_that_never_appears_is_taken_out(start):
    engine = start(patch("a", adding("a"), adding("a", "toy_moved:other")))
    assert hello() == "xa"
    assert engine.statuses()[0].state is State.SKIPPED and hello() == "x"


def test_a_patch_that_stays_without_a_part_says_which(start):
    engine = start(patch("a", adding("a"), adding("a", "toy_lib:gone", provides="the encore")))
    (status,) = engine.statuses()
    assert (status.state, hello()) == (State.APPLIED, "xa")
    assert status.detail == "without the encore: toy_lib has no gone"


@pytest.mark.parametrize("imported_first", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_a_swap_on_an_imported_name_wraps_the_swap_on_its_source(start, imported_first, order):
    if imported_first:
        hello()
    on_the_copy = patch("a", adding("a", "toy_user:hello", aliases=False))
    engine = start(*[on_the_copy, patch("b", adding("b"))][::order])
    assert hello() == "xba"
    engine.uninstall()
    assert sys.modules["toy_user"].hello is sys.modules["toy_lib"].greet and hello() == "x"


@pytest.mark.parametrize(
    ("loop", "state", "greeting"),
    [("toy_user", State.APPLIED, "xab"), ("toy_other", State.SKIPPED, "x")],
)
def test_a_failure_under_one_loop_costs_only_a_job_that_runs_it(start, loop, state, greeting):
    loops = adding("b", loop="toy_user"), adding("c", "toy_other:gone", loop="toy_other")
    engine = start(patch("a", adding("a"), *loops))
    importlib.import_module("toy_other")
    engine.choose(loop)
    assert (engine.statuses()[0].state, hello()) == (state, greeting)
