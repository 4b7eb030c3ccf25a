"""The `startup` patch: checks for a GPU, prints the patches' state, and compares the ranks."""

import contextlib
import sys
from collections.abc import Iterator

import torch

from megatron.hotpath.base import console, settings
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.engine import Call, Patch, Swap, banner, current
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.loops import LOOPS, Loop, first_steps, for_each_loop
from megatron.hotpath.job.patches.startup import agreement, flags
from megatron.hotpath.job.step import phases

_LIST = "the list of patches"


class _Reassignments(phases.Listener):
    """Looks for edits before each microbatch, since a script may replace a function at any step."""

    def enter(self, phase: Phase) -> None:
        if phase is Phase.FORWARD and current.engine and current.engine.compare_on_this_rank():
            banner.print_changes()


_reassignments = _Reassignments()


def _announce(loop: str | None) -> None:
    banner.announce(loop)
    phases.add(_reassignments)


def _reset() -> None:
    for loop in LOOPS:
        loop.stop()
    banner.reset()
    phases.remove(_reassignments)


def lacks_a_device() -> bool:
    # Unlike is_available(), this leaves CUDA uninitialised, so a script can still fork.
    return settings.current.device != "cpu" and torch.cuda.device_count() == 0


def stop_without_a_device() -> None:
    """Stop a job that has no GPU, because a cluster job must never fall back to the CPU unasked."""
    if lacks_a_device() and not {"-h", "--help"} & set(sys.argv):
        console.stop(UsageError("no GPU found; to train on the CPU, add --hotpath-device cpu"))


def _initializing(loop: Loop, call: Call) -> contextlib.AbstractContextManager[None]:
    if not call.arguments.get("allow_no_cuda"):  # upstream's data and checkpoint tools pass it
        stop_without_a_device()
    _announce(loop.module)
    first_steps.expect_the_loop()
    return agreement.at_the_first_barrier()


@contextlib.contextmanager
def _training(loop: Loop) -> Iterator[None]:
    _announce(loop.module)
    agreement.share_edits()
    yield


def _making_the_groups(call: Call) -> None:
    """Do the start-up checks for a user's own loop, which may never call a known `initialize`."""
    if not banner.announced():
        _announce(next((loop.module for loop in LOOPS if loop.module in sys.modules), None))
    agreement.compare()


def _loop_swaps(loop: Loop) -> tuple[Swap, ...]:
    return (
        loop.hook("initialize", _initializing, provides="the check for a GPU"),
        loop.while_training(_training, provides=_LIST),
    )


PATCH = Patch(
    name="startup",
    reason="Lists our flags in --help, stops a run with no GPU, and prints the patches' state.",
    swaps=(
        Swap(
            "megatron.core.parallel_state:initialize_model_parallel",
            hook=_making_the_groups,
            provides=_LIST,
        ),
        flags.SWAP,
        *for_each_loop(_loop_swaps),
    ),
    essential=True,
    on_uninstall=_reset,
)
