"""Prints the swap targets in Megatron that this Core lacks, optional ones too, as JSON."""

import importlib
import json
import sys

from megatron.hotpath.engine.patch import resolve
from megatron.hotpath.job import catalog
from megatron.hotpath.job.patches import cpu

lacking = set()
for patch in (*catalog.PATCHES, cpu.prepare()):
    for swap in patch.swaps:
        if swap.module.startswith(tuple(sys.argv[1:])):
            try:
                resolve(importlib.import_module(swap.module), swap.qualname)
            except (ImportError, AttributeError):
                lacking.add(swap.qualname)
print(json.dumps(sorted(lacking)))
