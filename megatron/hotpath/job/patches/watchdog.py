"""Notes gloo's sends and receives for the watchdog, since the flight recorder does not.

hosts/common/watchdog.py starts the watchdog itself.
"""

import functools
from types import ModuleType
from typing import Any

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job.recording.watch import transfers


def _noting(name: str) -> Swap:
    def replace(original: Function, module: ModuleType) -> Function:
        def transfer(self: Any, *args: Any, **kwargs: Any) -> Any:
            work = original(self, *args, **kwargs)
            if len(args) > 1 and work is not None and not args[0][0].is_cuda:
                transfers.note(self, name, args[1], work)
            return work

        # pybind11 knows a call from a method's own override by its name.
        transfer.__code__ = transfer.__code__.replace(co_name=name)
        return functools.wraps(original)(transfer)

    return Swap(f"torch.distributed:ProcessGroup.{name}", replace, provides=f"gloo's {name}")


PATCH = Patch(
    name="watchdog",
    reason="Says which rank has hung a job, and takes requests from `hotpath capture`.",
    swaps=(_noting("send"), _noting("recv")),
    requires=("phases",),
    asked_by=("--hotpath-hang-seconds", "--hotpath-dir"),
    needs_loop=True,
)
