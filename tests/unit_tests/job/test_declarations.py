"""What every patch must declare, so that a new one cannot be unsafe on a fork in silence."""

import ast
import collections
import functools
import inspect
import json
import re
import textwrap

import pytest

from megatron.hotpath.engine import fingerprints
from megatron.hotpath.job import catalog
from tests import jobs

SWAPS = [(patch.name, swap) for patch in catalog.PATCHES for swap in patch.swaps]


def runs(node, name):
    """Whether evaluating it always calls `name`, or hands it to a function that will."""
    match node:
        case ast.Call(func, args) if any(getattr(n, "id", None) == name for n in (func, *args)):
            return True
        case ast.IfExp(test, body, orelse):
            return runs(test, name) or (runs(body, name) and runs(orelse, name))
        case ast.BoolOp(values=[first, *_]):
            return runs(first, name)
        case ast.Lambda() | ast.FunctionDef() | ast.For() | ast.While():
            return False
    return any(runs(child, name) for child in ast.iter_child_nodes(node))


def always_runs(body, name):
    """Whether every path through these statements does."""
    for index, node in enumerate(body):
        rest = body[index + 1 :]
        match node:
            case ast.If(test, then, orelse) if not runs(test, name):
                return always_runs([*then, *rest], name) and always_runs([*orelse, *rest], name)
            case ast.With(body=inner) | ast.Try(body=inner):
                return always_runs([*inner, *rest], name)
        if runs(node, name) or isinstance(node, ast.Return):
            return runs(node, name)
    return False


def only_wraps(replace):
    """Whether each function that `replace` may return always calls the original."""
    while isinstance(replace, functools.partial):
        replace = replace.func
    tree = ast.parse(textwrap.dedent(inspect.getsource(replace))).body[0]
    original = next(arg.arg for arg in tree.args.args if arg.arg != "self")
    inner = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    returned = {
        n.id
        for r in tree.body
        if isinstance(r, ast.Return)
        for n in ast.walk(r)
        if isinstance(n, ast.Name)
    }
    if made := [node for node in inner if node.name in returned]:
        return all(always_runs(node.body, original) for node in made)
    # It has another function make the replacement.
    scope = replace.__globals__ | inspect.getclosurevars(replace).nonlocals
    makers = [
        scope[node.func.id]
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and isinstance(node.func, ast.Name)
        and [getattr(arg, "id", None) for arg in node.args[:1]] == [original]
        and node.func.id in scope
    ]
    return bool(makers) and all(map(only_wraps, makers))


def may_skip(hook):
    """Whether a hook, or the function that it binds to a loop, calls `skip`."""
    if isinstance(hook, functools.partial):
        return any(map(may_skip, filter(inspect.isroutine, (hook.func, *hook.args))))
    return not inspect.isbuiltin(hook) and ".skip(" in inspect.getsource(hook)


def always_runs_the_original(swap):
    if swap.hook:
        return not may_skip(swap.hook)
    return only_wraps(swap.replace)


def test_a_hook_that_skips_is_seen():
    skipping = {name for name, swap in SWAPS if swap.hook and may_skip(swap.hook)}
    assert {"deferred-checks", "step-tail"} <= skipping and "phases" not in skipping


def test_no_function_gets_two_wrappers():
    """Hooks share one wrapper, and each replacement is another."""
    wrappers = collections.defaultdict(set)
    for _, swap in SWAPS:
        wrappers[swap.target].add("hooks" if swap.hook else swap)
    assert [target for target, found in wrappers.items() if len(found) > 1] == []


def test_no_patch_reads_frames_or_bytecode_itself():
    """step/frames.py answers such questions."""
    files = list((jobs.ROOT / "megatron/hotpath/job/patches").rglob("*.py"))
    words = re.compile(r"_getframe|currentframe|__code__|\bf_code|import dis\b")
    assert len(files) > 20 and [path.name for path in files if words.search(path.read_text())] == []


def test_a_swap_that_may_skip_the_original_says_what_it_stands_for():
    def declared(swap):
        return any(f"{swap.target}.".startswith(f"{name}.") for name in swap.stood_for)

    undeclared = {name for name, s in SWAPS if not (declared(s) or always_runs_the_original(s))}
    # That patch skips torch's dispatcher only, and calls whichever function the operator would.
    assert undeclared == {"flash-calls"}


def replacing(original, module):
    def divide(a, b):
        return a // b

    return divide


def with_a_fast_path(original, module):
    def divide(a, b):
        if b == 1:
            return a
        return original(a, b)

    return divide


def remembering(original, module):
    def divide(a, b):
        return module.known.get((a, b)) or original(a, b)

    return divide


def from_elsewhere(original, module):
    return divmod


@pytest.mark.parametrize("replace", [replacing, with_a_fast_path, remembering, from_elsewhere])
def test_that_check_can_fail(replace):
    assert not only_wraps(replace)


def test_each_declared_function_has_a_fingerprint_and_no_other_has():
    files = [json.loads(path.read_text())["functions"] for path in fingerprints.files()]
    recorded = collections.ChainMap(*files)
    declared = {name for _, swap in SWAPS for name in (*swap.stood_for, *swap.trusts)}
    assert {name for name, found in recorded.items() if found} == declared == set(recorded)


def at_import(node):
    yield node
    if not isinstance(node, ast.FunctionDef | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from at_import(child)


def test_no_patch_needs_a_private_name_of_torchs_to_be_imported():
    """One that a new torch has dropped must cost its patch, and not `install()`."""
    job, private = jobs.ROOT / "megatron/hotpath/job", []
    # By the watchdog and the audit, once they run.
    lazily_imported = ("flight_recorder.py", "calls.py", "would_wait.py")
    for path in (path for path in job.rglob("*.py") if path.name not in lazily_imported):
        for node in at_import(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom | ast.Attribute):
                text = ast.unparse(node)
                is_private = "._" in text.replace(".__", "") or "import _" in text
                private += [(path.name, text)] * ("torch" in text and is_private)
    assert private == []
