"""Describes a simulated GPU, and gives the variables that put a process on it."""

import os
from dataclasses import dataclass, fields
from pathlib import Path

from megatron.hotpath.simgpu import build, cache, engine

_SITE = Path(__file__).with_name("site")


@dataclass(frozen=True)
class Device:
    """Each field but `engine` reaches the library as SIMGPU_<FIELD>, if it is set."""

    engine: bool = False  # with Transformer Engine
    ngc: bool = False  # with stand-ins for Apex and cuDNN's attention, as in an NGC container
    values: bool = False  # compute every result, on the CPU
    world_size: int | None = None  # pretend that this many ranks run
    rank: int | None = None
    kernel_us: float | None = None
    memory_gib: float | None = None
    capability: int | None = None  # 90 for compute capability 9.0

    def variables(self, mail: str | Path) -> dict[str, str]:
        """Return the variables for a process and its children. The first call builds the library.

        `mail` is an empty folder, through which the ranks exchange the data of their collectives.
        """
        library = build.library()
        paths = [_SITE, engine.site()] if self.engine else [_SITE]
        settings = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "engine"}
        return {
            **{f"SIMGPU_{name.upper()}": str(+value) for name, value in settings.items() if value},
            **(engine.variables() if self.engine else {}),
            "SIMGPU_MAIL": str(mail),
            # Ours goes last, so that a library which wraps CUDA's functions still gets their calls.
            "LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library}".strip(),
            "PYTHONPATH": in_front("PYTHONPATH", *paths),
            "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",  # or torch would ask NVML, which is absent
            "TORCH_NCCL_RANKS_PER_ROOT": str(2**30),  # or torch would use NCCL's scalable start-up
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # its pool of workers would import torch again
            "TRITON_LIBCUDA_PATH": str(library.parent),
            # Results tuned on kernels that do nothing must never reach a real job's caches.
            "TRITON_CACHE_DIR": str(cache.folder() / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(cache.folder() / "inductor"),
        }


def in_front(variable: str, *paths: str | Path) -> str:
    """Return the search path in the environment variable, with `paths` put first."""
    return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))
