"""Accumulates gradients on the stream that computes them, unless the job has CUDA graphs.

Up to Core 0.20 the loop builds DDP on a side stream, which only graphs need, and autograd then
accumulates there. The allocator cannot reuse a gradient's memory until that stream has caught up,
so it reserves more the further the host runs ahead, and without stock's waits it runs further.
We build DDP on the default stream, as Core 0.21 does.
"""

import contextlib
from collections.abc import Iterator

import torch

from megatron.hotpath.engine import Call, Patch, Swap
from megatron.hotpath.job.step import frames

_LOOPS = ("megatron.training.", "megatron.bridge.")  # a script may have its own reason for a stream


@contextlib.contextmanager
def _on_the_default_stream() -> Iterator[None]:
    given, default = torch.cuda.current_stream(), torch.cuda.default_stream()
    default.wait_stream(given)
    with torch.cuda.stream(default):
        yield
    given.wait_stream(default)


def _building_ddp(call: Call) -> contextlib.AbstractContextManager[None] | None:
    if (
        not torch.cuda.is_initialized()
        or getattr(call.arguments.get("config"), "cuda_graph_impl", None) != "none"
        or not frames.nearest_caller().name.startswith(_LOOPS)
    ):
        return None
    return _on_the_default_stream()


PATCH = Patch(
    name="ddp-stream",
    reason="Up to Core 0.20, gradients pass through a side stream, which costs memory.",
    swaps=(
        Swap(
            "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel.__init__",
            hook=_building_ddp,
            parameters=("config",),
        ),
    ),
)
