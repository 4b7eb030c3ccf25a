"""A simulated GPU. README.md says what it can and cannot show."""

import os
from pathlib import Path

from tests.simgpu import build, cache

_SITE = Path(__file__).with_name("site")


def active():
    return "SIMGPU_MAIL" in os.environ


def in_front(variable, *paths):
    """Return the search path in the environment variable, with `paths` put first."""
    return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))


def variables(mail):
    """Return the variables that put a process and its children on the simulated GPU.

    `mail` is an empty folder, through which the ranks exchange the data of their collectives.
    """
    library = build.library()
    return {
        "SIMGPU_MAIL": str(mail),
        # Ours goes last, so that a library which wraps CUDA's functions still gets their calls.
        "LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library}".strip(),
        "PYTHONPATH": in_front("PYTHONPATH", _SITE),
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",  # or torch would ask NVML, which is absent
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # its pool of workers would import torch again
        "TRITON_LIBCUDA_PATH": str(library.parent),
        # Results tuned on kernels that do nothing must never reach a real job's caches.
        "TRITON_CACHE_DIR": str(cache.FOLDER / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(cache.FOLDER / "inductor"),
    }
