"""Measures what comparing Megatron's functions with their fingerprints adds to start-up.

python tools/benchmarks/fingerprints.py
"""

import importlib
import time
import timeit
from collections.abc import Callable
from typing import Any

from megatron import hotpath
from megatron.hotpath.engine import current, edits

LOOP = "megatron.training.training"
spent = 0.0


def timed(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        global spent
        start = time.perf_counter()
        result = function(*args)
        spent += time.perf_counter() - start
        return result

    return run


if __name__ == "__main__":
    for name in ("differing", "edited_in_place", "import_modules", "Snapshot"):
        setattr(edits, name, timed(getattr(edits, name)))
    start = time.perf_counter()
    hotpath.install()
    importlib.import_module(LOOP)
    assert current.engine is not None
    for _ in ("at start-up", "when training starts"):
        current.engine.choose(LOOP)
        current.statuses()
    print(f"Start-up: {spent:.3f} s, of {time.perf_counter() - start:.1f} s with the imports")
    each = min(timeit.repeat(current.engine.compare_on_this_rank, number=1000)) * 1000
    print(f"Looking for a reassigned function: {each:.1f} us a microbatch")
