"""Gives the `nvtx-ranges` patch its loop's profiled steps."""

from megatron.hotpath.engine import Swap
from megatron.hotpath.job.hosts.common import loop
from megatron.hotpath.job.hosts.host import Host
from megatron.hotpath.job.patches import nvtx_ranges


def swaps(host: Host) -> tuple[Swap, ...]:
    return (loop.around_training(host, lambda host: nvtx_ranges.following(host.profile())),)
