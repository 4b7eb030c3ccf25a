"""Tells a released function from one that a fork has edited or a script has replaced.

A fingerprint is a hash of the function's syntax tree, without docstrings and annotations. So
comments and layout do not count, and it is the same on every Python. Each feature's folder has a
fingerprints.json with those of the supported releases, which tools/fingerprints.py writes.
"""

import ast
import functools
import hashlib
import inspect
import itertools
import json
import linecache
import re
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

FILE_NAME = "fingerprints.json"
FORMAT = 1

OURS = __name__.partition("engine.")[0]
# The modules that define the decorators on Megatron's functions.
DECORATORS = ("torch.", "contextlib", "nvtx.", "nemo.lens.")
_IGNORED_FIELDS = {"annotation", "returns", "ctx", "kind", "type_comment"}


class _Definition(NamedTuple):
    fingerprint: str
    decorators: int


_definitions: dict[int, tuple[CodeType, _Definition | None]] = {}  # by id: code is slow to hash


def _is_inert(node: Any, parent: ast.AST) -> bool:
    """Return whether a node is a docstring, or an empty part that some Pythons put in f-strings."""
    if type(node) is ast.Expr:
        return type(node.value) is ast.Constant
    return type(parent) is ast.JoinedStr and node.value == ""


@functools.cache
def _fields(names: tuple[str, ...]) -> list[str]:
    return sorted(set(names) - _IGNORED_FIELDS)


def _spell(node: Any, words: list[str]) -> None:
    """Append a tree to `words` as text. Empty fields are left out: new Pythons add such fields."""
    if not isinstance(node, ast.AST):
        return words.append(ascii(node))
    words.append(f"{type(node).__name__}(")
    for field in _fields(node._fields):
        if (value := getattr(node, field)) is None or value == []:
            continue
        words.append(f"{field}=")
        if type(value) is not list:
            _spell(value, words)
            continue
        for child in value:
            if not _is_inert(child, node):
                _spell(child, words)
    words.append(")")


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _of_methods(methods: Mapping[str, str | None]) -> str:
    return _hash(repr(sorted(methods.items())))


def of_tree(node: ast.FunctionDef | ast.ClassDef) -> str:
    """Return the fingerprint of a function, or of all of a class's methods."""
    if isinstance(node, ast.ClassDef):
        methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
        return _of_methods({method.name: of_tree(method) for method in methods})
    words: list[str] = []
    _spell(node, words)
    return _hash(" ".join(words))


def _source(code: CodeType) -> str:
    """Return a function's source. `inspect.getsource` would tokenise it, which slows start-up."""
    lines = linecache.getlines(code.co_filename)
    first = code.co_firstlineno - 1
    end = max(max(line or 0, last or 0) for line, last, _, _ in code.co_positions())
    indent = "".join(itertools.takewhile(str.isspace, "".join(lines[first : first + 1])))
    goes_on = re.compile(rf"{indent}\s|\s*($|[#)\]}}])").match  # with lines that compile to nothing
    return "".join([*lines[first:end], *itertools.takewhile(goes_on, lines[end:])])


def _read(code: CodeType) -> _Definition | None:
    text = _source(code)
    try:
        # A method is indented. Dedenting it would change its multi-line strings.
        (node,) = ast.parse(f"if 1:\n{text}" if text[:1].isspace() else text).body
    except (SyntaxError, ValueError):  # it was not compiled from that file
        return None
    node = node.body[0] if isinstance(node, ast.If) else node
    if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
        return None
    return _Definition(of_tree(node), len(node.decorator_list))


def _definition(code: CodeType) -> _Definition | None:
    if id(code) not in _definitions:
        _definitions[id(code)] = code, _read(code)
    return _definitions[id(code)][1]


def home(function: Any) -> str:
    """Return the module that defines a function. `functools.wraps` overwrites `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def _of_function(function: Any) -> str | None:
    wrappers = 0
    while hasattr(function, "__wrapped__"):
        source = home(function) or type(function).__module__
        if not source.startswith((OURS, *DECORATORS, "functools")):
            break
        wrappers += not source.startswith(OURS)
        function = function.__wrapped__
    found = _definition(function.__code__) if isinstance(function, FunctionType) else None
    # More wrappers than decorators means that someone added one, such as `torch.compile`.
    return found.fingerprint if found and wrappers <= found.decorators else None


def of_object(value: Any) -> str | None:
    """Return the fingerprint of a live function or class, seen through our own patches."""
    if not isinstance(value, type):
        return _of_function(getattr(value, "__func__", value))
    members = {name: getattr(each, "fget", each) for name, each in vars(value).items()}
    methods = {name: each for name, each in members.items() if inspect.isroutine(each)}
    return _of_methods({name: of_object(method) for name, method in methods.items()})


def files() -> list[Path]:
    return sorted(Path(__file__).parents[1].glob(f"job/*/*/{FILE_NAME}"))


@functools.cache
def _released() -> dict[str, set[str]]:
    """Return the released fingerprints of each module:qualname."""
    found: dict[str, set[str]] = {}
    for path in files():
        for target, fingerprints in json.loads(path.read_bytes())["functions"].items():
            found.setdefault(target, set()).update(fingerprints)
    return found


@functools.cache
def _by_name() -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for target, fingerprints in _released().items():
        found.setdefault(target.partition(":")[2].rpartition(".")[2], set()).update(fingerprints)
    return found


def is_released(target: str, value: Any) -> bool:
    """Return whether `value` is what some supported release has at that module:qualname."""
    return of_object(value) in _released().get(target, ())


def is_released_code(code: CodeType) -> bool:
    """Return whether this is the unedited code of any function that we have a fingerprint of."""
    known = _by_name().get(code.co_name)
    return bool(known and (found := _definition(code)) and found.fingerprint in known)
