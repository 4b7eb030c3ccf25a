"""Our place in Megatron's start-up: the check for a GPU, and the list of patches on each rank."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch

from megatron.hotpath.base import console, settings
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job.hosts.common import agreement, banner, first_steps, loop
from megatron.hotpath.job.hosts.host import Host

_LIST = "the list of patches"


def lacks_a_device() -> bool:
    # Unlike is_available(), this leaves CUDA uninitialised, so a script can still fork.
    return settings.current.device != "cpu" and torch.cuda.device_count() == 0


def stop_without_a_device() -> None:
    """A cluster job must never fall to the CPU unasked."""
    if lacks_a_device() and not {"-h", "--help"} & set(sys.argv):
        console.stop(UsageError("no GPU found; to train on the CPU, add --hotpath-device cpu"))


def swaps(host: Host) -> tuple[Swap, ...]:
    def replace(original: Function, module: ModuleType) -> Function:
        signature = inspect.signature(original)

        @functools.wraps(original)
        def initialize_megatron(*args: Any, **kwargs: Any) -> Any:
            # Upstream's data and checkpoint tools run without a GPU, and never come here or say so.
            if not signature.bind(*args, **kwargs).arguments.get("allow_no_cuda"):
                stop_without_a_device()
            banner.announce(host.loop)
            first_steps.expect_the_loop()
            with agreement.at_the_first_barrier():
                return original(*args, **kwargs)

        return initialize_megatron

    @contextlib.contextmanager
    def announcing(host: Host) -> Iterator[None]:
        banner.announce(host.loop)
        yield

    return (
        Swap(host.functions.initialize, replace, provides="the check for a GPU"),
        dataclasses.replace(loop.around_training(host, announcing), provides=_LIST),
    )


def patch(hosts: Sequence[Host]) -> Patch:
    def before_the_groups() -> None:
        """For a loop of the user's own, which may never import a host's."""
        if not banner.announced():
            banner.announce(next((host.loop for host in hosts if host.loop in sys.modules), None))
        agreement.compare()

    groups = "megatron.core.parallel_state:initialize_model_parallel"
    return Patch(
        name="startup",
        reason="Lists our flags in --help, stops a run with no GPU, and prints each patch's state.",
        swaps=(dataclasses.replace(loop.calling_first(groups, before_the_groups), provides=_LIST),),
        essential=True,
    )
