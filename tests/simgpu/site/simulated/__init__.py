"""The simulated GPU's Python half."""

import atexit
import contextlib
import os

from simulated import library, no_values, values

_for_good = contextlib.ExitStack()


def install(torch):
    no_values.stand_alone()
    values.follow_graphs()
    values.follow_printing()
    atexit.register(_for_good.close)
    follow_the_environment()


def follow_the_environment():
    library.kernel_us.value = float(os.environ.get("SIMGPU_KERNEL_US", 0))
    if ranks := os.environ.get("SIMGPU_RANK_0_OF"):
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=ranks)
    if os.environ.get("SIMGPU_VALUES") == "1":
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # nothing could compute a compiled kernel's result
        _for_good.enter_context(values.computing())
