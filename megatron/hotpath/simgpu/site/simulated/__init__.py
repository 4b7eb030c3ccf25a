"""The simulated GPU's Python half."""

import atexit
import contextlib
import os
from types import ModuleType

from simulated import alone, library, ngc, values

_until_exit = contextlib.ExitStack()


def install(torch: ModuleType) -> None:
    alone.fake_other_ranks()
    values.patch_graphs()
    values.patch_printing()
    atexit.register(_until_exit.close)
    follow_the_environment()


def follow_the_environment() -> None:
    """Apply the SIMGPU_* variables. A forked rank calls this again once it has its own."""
    library.kernel_us.value = float(os.environ.get("SIMGPU_KERNEL_US", 0))
    if ranks := os.environ.get("SIMGPU_WORLD_SIZE"):
        os.environ.update(RANK=os.environ.get("SIMGPU_RANK", "0"), LOCAL_RANK="0", WORLD_SIZE=ranks)
    if ngc.is_wanted():
        ngc.add_apex()
    if os.environ.get("SIMGPU_VALUES") == "1":
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # nothing could compute a compiled kernel's result
        _until_exit.enter_context(values.computing())
