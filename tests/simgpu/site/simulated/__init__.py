"""The simulated GPU's Python half."""

import atexit
import contextlib
import os

from simulated import library, no_values, values

_until_exit = contextlib.ExitStack()


def install(torch):
    no_values.fake_other_ranks()
    values.patch_graphs()
    values.patch_printing()
    atexit.register(_until_exit.close)
    follow_the_environment()


def follow_the_environment():
    """Apply the SIMGPU_* variables. A forked rank calls this again once it has its own."""
    library.kernel_us.value = float(os.environ.get("SIMGPU_KERNEL_US", 0))
    if ranks := os.environ.get("SIMGPU_RANK_0_OF"):
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=ranks)
    if os.environ.get("SIMGPU_VALUES") == "1":
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # nothing could compute a compiled kernel's result
        _until_exit.enter_context(values.computing())
