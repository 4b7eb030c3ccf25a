"""Lets Megatron start from a plain wheel.

At start-up Megatron runs `make` in core/datasets and exits if that fails. A wheel has the built
helper and no Makefile, so there it always fails. A checkout has its Makefile and is left alone.
"""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from megatron.hotpath.engine import ITSELF, NotNeeded, Patch, Swap


def _skip_make(original: Callable[[], None], module: ModuleType) -> Callable[[], None]:
    if Path(str(module.__file__)).with_name("Makefile").exists():
        raise NotNeeded("this tree has its Makefile")

    def compile_helpers() -> None:
        if importlib.util.find_spec(f"{module.__package__}.helpers_cpp") is None:
            original()

    return compile_helpers


PATCH = Patch(
    name="dataset-helpers",
    reason="Start-up runs make for a helper that the wheel ships built, with no Makefile.",
    swaps=(Swap("megatron.core.datasets.utils:compile_helpers", _skip_make, stands_for=(ITSELF,)),),
    essential=True,
)
