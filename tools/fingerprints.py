"""Records the fingerprints of a release's functions, for those that the patches stand in for.

    python tools/fingerprints.py megatron-core==0.22.0    # a wheel, which pip downloads
    python tools/fingerprints.py Megatron-LM              # a checkout
    python tools/fingerprints.py                          # all recorded wheels again

It reads the source and runs none of it. Read what it lists as new before you commit it: recording a
fingerprint says that the patch is right for that code. Each feature's go in its own folder.
"""

import argparse
import ast
import functools
import importlib.util
import json
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from megatron.hotpath.engine import Patch, fingerprints
from megatron.hotpath.job import catalog

type Definition = ast.FunctionDef | ast.ClassDef


def targets_by_file() -> dict[Path, set[str]]:
    """Return each feature's fingerprints file, with the functions that its patches declare."""
    found: dict[Path, set[str]] = {}
    for name, module in list(sys.modules.items()):
        patch = vars(module).get("PATCH") if name.startswith(f"{catalog.__package__}.") else None
        for swap in patch.swaps if isinstance(patch, Patch) else ():
            if declared := {*swap.stood_for, *swap.trusts}:
                file = Path(str(module.__file__)).with_name(fingerprints.FILE_NAME)
                found.setdefault(file, set()).update(declared)
    return found


def targets() -> list[str]:
    return sorted(set().union(*targets_by_file().values()))


@functools.cache
def _parsed(path: Path) -> ast.Module:
    return ast.parse(path.read_bytes())


def _statements(body: list[ast.stmt]) -> Iterator[ast.AST]:
    """Yield all that run when this body does, those under `if` and `try` too."""
    for node in body:
        yield node
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield from _statements(list(ast.iter_child_nodes(node)))  # type: ignore[arg-type]


def definitions(root: Path, target: str) -> Iterator[tuple[Path, Definition]]:
    """Yield each place that may define that module:qualname, following imports."""
    module, _, qualname = target.partition(":")
    stem = root / module.replace(".", "/")
    path = next((p for p in (stem / "__init__.py", stem.with_suffix(".py")) if p.is_file()), None)
    first, _, method = qualname.partition(".")
    for node in _statements(_parsed(path).body) if path else ():
        assert path is not None
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == first:
            if not method:
                yield path, node
            for inner in node.body:
                if isinstance(inner, ast.FunctionDef) and inner.name == method:
                    yield path, inner
        elif isinstance(node, ast.ImportFrom):
            package = module if path.stem == "__init__" else module.rpartition(".")[0]
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                if alias.name == "*" or (alias.asname or alias.name) == first:
                    name = first if alias.name == "*" else alias.name
                    yield from definitions(root, f"{source}:{name}.{method}".rstrip("."))


def _unpacked(requirement: str, folder: Path) -> Path:
    download = ["download", "--quiet", "--no-deps", "--only-binary", ":all:", "--dest", folder]
    if subprocess.run([sys.executable, "-m", "pip", *map(str, download), requirement]).returncode:
        sys.exit(f"cannot download a wheel of {requirement}")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith(".py")])
    return folder


def _read(release: str) -> list[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as scratch:
        root = _unpacked(release, Path(scratch)) if "==" in release else Path(release)
        found = [(target, node) for target in targets() for _, node in definitions(root, target)]
    if not found:
        sys.exit(
            f"{release} has none of the functions. Name a checkout's top folder, or NAME==X.Y.Z"
        )
    return [(target, fingerprints.of_tree(node)) for target, node in found]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("releases", nargs="*", metavar="NAME==VERSION or CHECKOUT")
    before: dict[str, dict[str, str]] = {}
    for file in fingerprints.files():
        before |= json.loads(file.read_bytes())["functions"]
    known = {
        target: {each: set(names.split()) for each, names in before.get(target, {}).items()}
        for target in targets()
    }
    recorded = {name for each in known.values() for names in each.values() for name in names}
    for release in parser.parse_args().releases or sorted(n for n in recorded if "==" in n):
        name = release if "==" in release else Path(release).resolve().name.replace(" ", "-")
        for target, fingerprint in _read(release):
            if fingerprint not in known[target]:
                print(f"new in {name}: {target}")
            known[target].setdefault(fingerprint, set()).add(name)
    functions = {
        target: {each: " ".join(sorted(names)) for each, names in found.items()}
        for target, found in known.items()
    }
    wanted = targets_by_file()
    for file in set(fingerprints.files()) - wanted.keys():
        file.unlink()
    for file, names in wanted.items():
        document = {"format": fingerprints.FORMAT, "functions": {n: functions[n] for n in names}}
        file.write_text(json.dumps(document, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
