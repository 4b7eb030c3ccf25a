"""The `startup` patch: checks for a GPU, prints the patches' state, and compares the ranks."""

import atexit
import contextlib
import sys
from collections.abc import Iterator

import torch

from megatron.hotpath.base import console, launcher, settings
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.engine import Call, Patch, Swap, banner, current
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.loops import CORE, LOOPS, Loop, for_each_loop, is_in_pretrain
from megatron.hotpath.job.patches.startup import agreement, flags, ray_workers, shared_folder
from megatron.hotpath.job.step import phases

_LIST = "the list of patches"


class _Reassignments(phases.Listener):
    """Looks for edits before each microbatch, since a script may replace a function at any step."""

    def enter(self, phase: Phase) -> None:
        if phase is Phase.FORWARD and current.engine and current.engine.compare_on_this_rank():
            banner.print_changes()


_reassignments = _Reassignments()
_has_groups = False


def _announce() -> None:
    banner.print_changes()
    phases.add(_reassignments)


def _reset() -> None:
    global _has_groups
    _has_groups = False
    for loop in (*LOOPS, CORE):
        loop.stop()
    atexit.unregister(_warn_that_nothing_trained)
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
    if current.engine and not CORE.running:
        current.engine.choose(loop.module)
    _announce()
    return agreement.at_the_first_barrier()


@contextlib.contextmanager
def _training(loop: Loop) -> Iterator[None]:
    atexit.unregister(_warn_that_nothing_trained)
    if loop is not CORE:
        CORE.stop()  # the script may have taken steps of its own first
    if current.engine:
        if loop is CORE and current.engine.loop is None:  # we were installed after the groups
            shared_folder.claim()
        current.engine.begin_training(loop.module)
    _announce()
    if loop is not CORE:  # in a loop that we do not know, some ranks may never train
        agreement.share_edits()
    yield


def _making_the_groups(call: Call) -> None:
    """Do the start-up checks for any loop, since it may never call a known `initialize`."""
    global _has_groups
    # By the time that a loop rebuilds its groups, ranks that have not trained have other patches.
    if _has_groups or CORE.running or (engine := current.engine) is None:
        return
    _has_groups = True
    if engine.loop is None:
        engine.choose(CORE.module)
        # An import proves nothing, but then a known loop may yet run. The first step will tell.
        if not any(loop.module in sys.modules for loop in LOOPS):
            _announce()
    agreement.compare()
    if engine.loop == CORE.module or launcher.in_ray_worker():
        shared_folder.claim()
    atexit.unregister(_warn_that_nothing_trained)
    if settings.current.dir and not is_in_pretrain():
        atexit.register(_warn_that_nothing_trained)


def _warn_that_nothing_trained() -> None:
    if not (console.stopped or hasattr(sys, "last_exc")):
        banner.fault(
            "step-record",
            "this process ran no training step that hotpath could see, so it has no record. If it "
            "did train, put each step in `with hotpath.step():`",
        )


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
        ray_workers.SWAP,
        *for_each_loop(_loop_swaps),
        CORE.while_training(_training, provides=_LIST),
    ),
    essential=True,
    on_uninstall=_reset,
)
